//! Execution functions: what `fleetd call`, templates and `module.run` can ask for.

use serde_json::Value;

use crate::JsonMap;
use crate::diagnostic::Problem;
use crate::state::Call;
use crate::text::did_you_mean;

/// An execution function's name and parameters.
pub struct FunctionSignature {
    pub name: &'static str,
    /// In positional order. `*name` takes all further positional arguments, and `**` any named one.
    pub parameters: &'static [&'static str],
    pub required: usize,
}

const fn function(name: &'static str, parameters: &'static [&'static str], required: usize) -> FunctionSignature {
    FunctionSignature { name, parameters, required }
}

/// `output_loglevel` is taken and has nothing to do, since no output is logged.
const COMMAND: &[&str] = &[
    "cmd",
    "cwd",
    "stdin",
    "runas",
    "shell",
    "python_shell",
    "env",
    "timeout",
    "umask",
    "ignore_retcode",
    "redirect_stderr",
    "output_loglevel",
];
const NAME: &[&str] = &["name"];
const UNIT: &[&str] = &["name", "no_block"];
const PACKAGES: &[&str] = &["name", "pkgs"];
const PATH: &[&str] = &["path"];
const ADDRESSES: &[&str] = &["interface", "include_loopback", "cidr", "type"];

/// Functions that the agent runs.
pub const HOST_FUNCTIONS: &[FunctionSignature] = &[
    function("alternatives.check_exists", &["name", "path"], 2),
    function("alternatives.check_installed", &["name", "path"], 2),
    function("alternatives.show_current", NAME, 1),
    function("cloud_init.errors", &[], 0),
    function("cmd.has_exec", &["cmd"], 1),
    function("cmd.retcode", COMMAND, 1),
    function("cmd.run", COMMAND, 1),
    function("cmd.run_all", COMMAND, 1),
    function("cmd.run_stderr", COMMAND, 1),
    function("cmd.run_stdout", COMMAND, 1),
    function("cmd.shell", COMMAND, 1),
    function("cmd.which", &["cmd"], 1),
    function("cmd.which_bin", &["cmds"], 1),
    function("disk.grow", &["boot", "further"], 0),
    function("disk.inodeusage", &[], 0),
    function("disk.percent", &["args"], 0),
    function("disk.usage", &[], 0),
    function("dnsutil.A", &["host"], 1),
    function("dnsutil.AAAA", &["host"], 1),
    function("environ.get", &["key", "default"], 1),
    function("file.append", &["path", "*args"], 1),
    function("file.chown", &["path", "user", "group"], 3),
    function("file.contains", &["path", "text"], 2),
    function("file.contains_regex", &["path", "regex"], 2),
    function("file.copy", &["src", "dst"], 2),
    function("file.directory_exists", PATH, 1),
    function("file.file_exists", PATH, 1),
    function("file.find", &["path", "name", "type", "maxdepth", "mindepth", "print"], 1),
    function("file.get_group", PATH, 1),
    function("file.get_hash", &["path", "form"], 1),
    function("file.get_mode", PATH, 1),
    function("file.get_user", PATH, 1),
    function("file.group_to_gid", &["group"], 1),
    function("file.is_link", PATH, 1),
    function("file.mkdir", &["dir_path", "user", "group", "mode"], 1),
    function("file.move", &["src", "dst"], 2),
    function("file.path_exists_glob", PATH, 1),
    function("file.read", PATH, 1),
    function("file.readdir", PATH, 1),
    function("file.readlink", PATH, 1),
    function("file.remove", PATH, 1),
    function("file.rename", &["src", "dst"], 2),
    function(
        "file.replace",
        &[
            "path",
            "pattern",
            "repl",
            "count",
            "flags",
            "append_if_not_found",
            "prepend_if_not_found",
            "not_found_content",
            "backup",
            "ignore_if_missing",
        ],
        3,
    ),
    function("file.search", &["path", "pattern", "ignore_if_missing"], 2),
    function("file.set_mode", &["path", "mode"], 2),
    function("file.stats", PATH, 1),
    function("file.symlink", &["src", "path", "force"], 2),
    function("file.touch", &["name", "atime", "mtime"], 1),
    function("file.user_to_uid", &["user"], 1),
    function("file.write", &["path", "*args"], 1),
    function("grains.append", &["key", "val"], 2),
    function("grains.delkey", &["key"], 1),
    function("grains.remove", &["key", "val"], 2),
    function("grains.setval", &["key", "val"], 2),
    function("grains.setvals", &["grains"], 1),
    function("group.add", &["name", "gid", "system"], 1),
    function("group.adduser", &["name", "username"], 2),
    function("group.delete", NAME, 1),
    function("group.deluser", &["name", "username"], 2),
    function("group.info", NAME, 1),
    function("network.default_route", &["family"], 0),
    function("network.get_hostname", &[], 0),
    function("network.hw_addr", &["iface"], 1),
    function("network.in_subnet", &["cidr"], 1),
    function("network.interface", &["iface"], 1),
    function("network.interface_ip", &["iface"], 1),
    function("network.interfaces", &[], 0),
    function("network.ip_addrs", ADDRESSES, 0),
    function("network.ip_addrs6", ADDRESSES, 0),
    function("network.ipaddrs", ADDRESSES, 0),
    function("network.subnets", &["interfaces"], 0),
    function("pkg.hold", PACKAGES, 0),
    function(
        "pkg.install",
        &["name", "refresh", "fromrepo", "skip_verify", "pkgs", "sources", "version", "install_recommends"],
        0,
    ),
    function("pkg.latest_version", &["*names", "refresh"], 0),
    function("pkg.list_pkgs", &[], 0),
    function("pkg.list_upgrades", &["refresh"], 0),
    function("pkg.patch", &["only", "exclude", "test", "refresh"], 0),
    function("pkg.purge", PACKAGES, 0),
    function("pkg.refresh_db", &[], 0),
    function("pkg.remove", PACKAGES, 0),
    function("pkg.unhold", PACKAGES, 0),
    function("pkg.upgrade", &["refresh", "dist_upgrade"], 0),
    function("pkg.version", &["*names"], 0),
    function("saltutil.refresh_grains", &["refresh_pillar"], 0),
    function("saltutil.refresh_modules", &[], 0),
    function("saltutil.refresh_pillar", &["wait"], 0),
    function("saltutil.sync_all", &["refresh"], 0),
    function("saltutil.sync_grains", &["refresh"], 0),
    function("service.available", NAME, 1),
    function("service.disable", UNIT, 1),
    function("service.disabled", NAME, 1),
    function("service.enable", UNIT, 1),
    function("service.enabled", NAME, 1),
    function("service.force_reload", UNIT, 1),
    function("service.mask", NAME, 1),
    function("service.masked", NAME, 1),
    function("service.missing", NAME, 1),
    function("service.reload", UNIT, 1),
    function("service.restart", UNIT, 1),
    function("service.start", UNIT, 1),
    function("service.status", NAME, 1),
    function("service.stop", UNIT, 1),
    function("service.systemctl_reload", &[], 0),
    function("service.unmask", NAME, 1),
    function("status.loadavg", &[], 0),
    function("status.meminfo", &[], 0),
    function("status.nproc", &[], 0),
    function("status.uptime", &[], 0),
    function("system.reboot", &["at_time"], 0),
    function("test.echo", &["text"], 1),
    function("test.false", &[], 0),
    function("test.ping", &[], 0),
    function("test.sleep", &["length"], 1),
    function("test.true", &[], 0),
    function("test.version", &[], 0),
    function(
        "user.add",
        &["name", "uid", "gid", "groups", "home", "shell", "unique", "system", "fullname", "createhome"],
        1,
    ),
    function("user.chgroups", &["name", "groups", "append"], 2),
    function("user.chshell", &["name", "shell"], 2),
    function("user.delete", &["name", "remove", "force"], 1),
    function("user.info", NAME, 1),
    function("user.list_groups", NAME, 1),
    function("user.list_users", &[], 0),
    function("user.primary_group", NAME, 1),
];

/// The one question of a template that the server answers from what it has stored.
pub const MINE_GET: FunctionSignature =
    function("mine.get", &["tgt", "fun", "tgt_type", "exclude_minion", "expr_form"], 2);

/// Functions of `fleetd call` that the server works out.
pub const FLEET_FUNCTIONS: &[FunctionSignature] = &[
    function("agent.rotate_key", &[], 0),
    function("agent.upgrade", &["patience"], 0),
    function("grains.get", &["key", "default"], 1),
    function("grains.item", &["*keys"], 0),
    function("grains.items", &[], 0),
    function("grains.ls", &[], 0),
    MINE_GET,
    function("mine.update", &[], 0),
    function("pillar.get", &["key", "default"], 1),
    function("pillar.item", &["*keys"], 0),
    function("pillar.items", &["pillar", "unmask"], 0),
    function("pillar.ls", &[], 0),
    function("state.apply", &["mods", "test", "pillar", "saltenv"], 0),
    function("state.highstate", &["test", "pillar", "saltenv"], 0),
    function("state.render", &["name", "pillar"], 0),
    function("state.show_highstate", &["pillar", "saltenv"], 0),
    function("state.show_low_sls", &["mods", "test", "pillar", "saltenv"], 1),
    function("state.show_lowstate", &["pillar", "saltenv"], 0),
    function("state.show_sls", &["mods", "test", "pillar", "saltenv"], 1),
    function("state.show_states", &["pillar", "saltenv"], 0),
    function("state.show_templates", &["mods", "pillar"], 0),
    function("state.show_top", &["pillar", "saltenv"], 0),
    function("state.single", &["fun", "name", "test", "pillar", "**"], 2),
    function("state.sls", &["mods", "test", "pillar", "saltenv"], 1),
    function("state.sls_id", &["id_", "mods", "test", "pillar", "saltenv"], 2),
];

impl FunctionSignature {
    pub fn find_on_host(name: &str) -> Option<&'static Self> {
        HOST_FUNCTIONS.iter().find(|signature| signature.name == name)
    }

    pub fn find(name: &str) -> Result<&'static Self, Problem> {
        let all = || HOST_FUNCTIONS.iter().chain(FLEET_FUNCTIONS);
        all().find(|signature| signature.name == name).ok_or_else(|| {
            Problem::new(format!("`{name}` is not a function"))
                .next(did_you_mean(name, all().map(|signature| signature.name)))
        })
    }

    /// Names the positional arguments, and refuses those that are missing, doubled or unknown.
    pub fn bind(&self, call: &Call) -> Result<JsonMap, Problem> {
        let (name, mut bound, mut given) = (self.name, JsonMap::new(), call.args.iter().cloned());
        for parameter in self.parameters.iter().filter(|parameter| **parameter != "**") {
            match parameter.strip_prefix('*') {
                Some(rest) => bound.extend([(rest.into(), given.by_ref().collect::<Value>())]),
                None => bound.extend(given.next().map(|value| (parameter.to_string(), value))),
            }
        }
        if given.next().is_some() {
            return Err(format!("{name} takes at most {} arguments, not {}", bound.len(), call.args.len()).into());
        }
        for (key, value) in &call.kwargs {
            if !self.parameters.iter().any(|parameter| parameter == key || *parameter == "**") {
                return Err(
                    Problem::new(format!("{name} has no argument `{key}`")).next(did_you_mean(key, self.parameters))
                );
            }
            if bound.insert(key.clone(), value.clone()).is_some() {
                return Err(format!("{name} got `{key}` twice").into());
            }
        }
        match self.parameters[..self.required].iter().find(|parameter| !bound.contains_key(**parameter)) {
            Some(missing) => Err(format!("{name} needs the argument `{missing}`").into()),
            None => Ok(bound),
        }
    }
}
