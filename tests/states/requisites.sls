# Each id ends in what its state must report.

a-changed: {cmd.run: [name: 'true']}
b-ok: {cmd.run: [name: 'false', unless: 'true']}
c-failed: {cmd.run: [name: 'false']}

require-failed: {cmd.run: [name: 'true', require: [a-changed, c-failed]]}
require-any-changed: {cmd.run: [name: 'true', require_any: [c-failed, b-ok]]}
require-any-failed: {cmd.run: [name: 'true', require_any: [c-failed, require-failed]]}
watch-changed: {cmd.wait: [name: 'true', watch: [b-ok, a-changed]]}
watch-ok: {cmd.wait: [name: 'false', watch: [b-ok]]}
watch-any-changed: {cmd.wait: [name: 'true', watch_any: [c-failed, a-changed]]}
onchanges-changed: {cmd.run: [name: 'true', onchanges: [a-changed, b-ok]]}
onchanges-any-ok: {cmd.run: [name: 'false', onchanges_any: [b-ok, watch-ok]]}
onfail-ok: {cmd.run: [name: 'false', onfail: [a-changed], require: [b-ok]]}
onfail-any-changed: {cmd.run: [name: 'true', onfail_any: [a-changed, c-failed]]}
onfail-all-ok: {cmd.run: [name: 'false', onfail_all: [a-changed, c-failed]]}
onfail-all-changed: {cmd.run: [name: 'true', onfail_all: [c-failed, require-failed]]}
use-ok: {cmd.run: [name: 'exit 2', use: [cmd: b-ok]]}

target-changed: {cmd.run: [name: ': target']}
before-changed: {cmd.run: [name: ': before', prereq: [target-changed]]}
quiet-target-ok: {cmd.run: [name: ': quiet', unless: 'true']}
not-before-ok: {cmd.run: [name: 'exit 3', prereq: [quiet-target-ok]]}

late-changed: {cmd.run: [name: ': late', listen: [cmd: last-changed]]}
deaf-ok: {cmd.wait: [name: 'exit 4', listen: [cmd: b-ok]]}

check-failed: {cmd.run: [name: ': checked', check_cmd: ['false']]}
function-ok: {cmd.run: [name: 'exit 5', unless: [{fun: file.directory_exists, path: /etc}]]}
function-changed: {cmd.run: [name: 'true', onlyif: [{fun: user.info, args: [root], get_return: name}]]}
last-changed: {cmd.run: [name: ': last']}
