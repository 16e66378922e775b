//! The functions that fleetd has, and their arguments. The compiler, the agent and the manual all read this table.

use serde_json::Value;

use crate::JsonMap;
use crate::state::{Call, scalar_text};
use crate::text::did_you_mean;
use crate::units::Mode;

/// What an argument's value must look like.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Text,
    /// One piece of text, or a list of them.
    Texts,
    Flag,
    Number,
    Mode,
    Any,
}

impl Kind {
    /// `None` always passes: templates write it for "not set".
    pub fn check(self, value: &Value) -> Result<(), String> {
        let (fits, wanted) = match (self, value) {
            (Self::Any, _) | (_, Value::Null) => return Ok(()),
            (Self::Mode, _) => return Mode::parse(&scalar_text(value).unwrap_or_else(|| value.to_string())).map(drop),
            (Self::Text, _) => (scalar_text(value).is_some(), "text"),
            (Self::Texts, Value::Array(items)) => {
                (items.iter().all(|item| scalar_text(item).is_some()), "a list of text")
            }
            (Self::Texts, _) => (scalar_text(value).is_some(), "text or a list of text"),
            (Self::Flag, _) => (value.is_boolean(), "True or False"),
            (Self::Number, _) => (scalar_text(value).is_some_and(|text| text.parse::<u32>().is_ok()), "a whole number"),
        };
        if fits { Ok(()) } else { Err(format!("it must be {wanted}")) }
    }
}

pub struct StateSignature {
    pub name: &'static str,
    pub arguments: &'static [(&'static str, Kind)],
    /// Arguments that Salt has and fleetd lacks, separated by spaces. Using one fails the state.
    pub lacking: &'static str,
}

use Kind::{Any, Flag, Number, Text, Texts};

/// Arguments that every state takes, besides the requisites.
pub const GLOBAL: StateSignature = StateSignature {
    name: "every state",
    arguments: &[
        ("name", Text),
        ("names", Any),
        ("order", Text),
        ("unless", Texts),
        ("onlyif", Texts),
        ("creates", Texts),
        // Salt needs this to see newly installed Python modules. fleetd has nothing to reload.
        ("reload_modules", Flag),
    ],
    lacking: "prereq prereq_in listen listen_in require_any watch_any onchanges_any onfail_any onfail_all \
              retry failhard check_cmd runas runas_password umask parallel fire_event reload_grains reload_pillar \
              aggregate",
};

pub const REQUISITES: &[&str] = &[
    "require",
    "require_in",
    "watch",
    "watch_in",
    "onchanges",
    "onchanges_in",
    "onfail",
    "onfail_in",
    "use",
    "use_in",
];

pub const STATES: &[StateSignature] = &[
    StateSignature {
        name: "archive.extracted",
        arguments: &[
            ("source", Texts),
            ("source_hash", Text),
            ("skip_verify", Flag),
            ("archive_format", Text),
            ("if_missing", Text),
            ("enforce_toplevel", Flag),
            ("options", Text),
            ("user", Text),
            ("group", Text),
        ],
        lacking: "source_hash_name source_hash_update skip_files_list_verify password list_options force overwrite \
                  clean clean_parent trim_output use_cmd_unzip extract_perms enforce_ownership_on keep_source keep \
                  use_etag signature source_hash_sig signed_by_any signed_by_all keyring gnupghome",
    },
    StateSignature {
        name: "catalog.registered",
        arguments: &[
            ("id", Text),
            ("port", Number),
            ("address", Text),
            ("tags", Texts),
            ("meta", Any),
            ("path", Text),
            ("scheme", Text),
            ("interval", Text),
            ("timeout", Text),
            ("params", Any),
            ("labels", Any),
            ("scrape", Flag),
        ],
        lacking: "check checks",
    },
    StateSignature {
        name: "cmd.run",
        arguments: &[
            ("cwd", Text),
            ("runas", Text),
            ("shell", Text),
            ("env", Any),
            ("timeout", Number),
            ("success_retcodes", Texts),
        ],
        lacking: "root prepend_path stateful output_loglevel hide_output ignore_timeout use_vt bg stdin \
                  success_stdout success_stderr user group password quiet",
    },
    StateSignature {
        name: "file.directory",
        arguments: &[
            ("user", Text),
            ("group", Text),
            ("mode", Kind::Mode),
            ("dir_mode", Kind::Mode),
            ("makedirs", Flag),
        ],
        lacking: "recurse max_depth file_mode clean exclude_pat follow_symlinks force backupname allow_symlink \
                  children_only",
    },
    StateSignature {
        name: "file.managed",
        arguments: &[
            ("source", Texts),
            ("source_hash", Text),
            ("skip_verify", Flag),
            ("contents", Texts),
            ("contents_pillar", Texts),
            ("contents_newline", Flag),
            ("template", Text),
            ("context", Any),
            ("defaults", Any),
            ("user", Text),
            ("group", Text),
            ("mode", Kind::Mode),
            ("dir_mode", Kind::Mode),
            ("makedirs", Flag),
            ("replace", Flag),
            ("create", Flag),
            ("show_changes", Flag),
            ("show_diff", Flag),
        ],
        lacking: "source_hash_name keep_source attrs backup tmp_dir tmp_ext contents_grains contents_delimiter \
                  encoding encoding_errors allow_empty follow_symlinks selinux verify_ssl use_etag signature \
                  source_hash_sig signed_by_any signed_by_all keyring gnupghome ignore_ordering ignore_whitespace \
                  ignore_comment_characters new_file_diff",
    },
    StateSignature {
        name: "group.present",
        arguments: &[("gid", Number), ("system", Flag), ("addusers", Texts), ("delusers", Texts), ("members", Texts)],
        lacking: "non_unique local",
    },
    StateSignature {
        name: "pkg.installed",
        arguments: &[("pkgs", Any), ("version", Text), ("refresh", Flag), ("install_recommends", Flag)],
        lacking: "fromrepo skip_verify skip_suggestions sources allow_updates pkg_verify normalize ignore_epoch \
                  reinstall update_holds hold cache_valid_time only_upgrade resolve_capabilities enablerepo \
                  disablerepo force_yes force_conf_new",
    },
    StateSignature {
        name: "service.running",
        arguments: &[("enable", Flag), ("reload", Flag)],
        lacking: "sig init_delay no_block unmask unmask_runtime full_restart force timeout",
    },
    StateSignature {
        name: "user.present",
        arguments: &[
            ("uid", Number),
            ("gid", Text),
            ("groups", Texts),
            ("optional_groups", Texts),
            ("remove_groups", Flag),
            ("home", Text),
            ("createhome", Flag),
            ("shell", Text),
            ("fullname", Text),
            ("system", Flag),
            ("allow_uid_change", Flag),
            ("allow_gid_change", Flag),
        ],
        lacking: "usergroup password hash_password enforce_password empty_password password_lock unique roomnumber \
                  workphone homephone other loginclass date mindays maxdays inactdays warndays expire nologinit \
                  persist_home local gid_from_name",
    },
];

/// How an argument stands with a state function.
#[derive(Debug, PartialEq, Eq)]
pub enum Standing {
    Known(Kind),
    /// Salt has it and fleetd does not.
    Lacking,
    Unknown,
}

impl StateSignature {
    pub fn find(name: &str) -> Option<&'static Self> {
        STATES.iter().find(|signature| signature.name == name)
    }

    pub fn standing(&self, argument: &str) -> Standing {
        if let Some((_, kind)) = self.arguments.iter().chain(GLOBAL.arguments).find(|(name, _)| *name == argument) {
            Standing::Known(*kind)
        } else if REQUISITES.contains(&argument) {
            Standing::Known(Any)
        } else if self.lacking.split(' ').chain(GLOBAL.lacking.split(' ')).any(|name| name == argument) {
            Standing::Lacking
        } else {
            Standing::Unknown
        }
    }

    pub fn argument_names(&self) -> impl Iterator<Item = &'static str> {
        self.arguments.iter().chain(GLOBAL.arguments).map(|(name, _)| *name).chain(REQUISITES.iter().copied())
    }
}

/// An execution function.
pub struct FunctionSignature {
    pub name: &'static str,
    /// In positional order.
    pub parameters: &'static [&'static str],
    pub required: usize,
}

const fn function(name: &'static str, parameters: &'static [&'static str], required: usize) -> FunctionSignature {
    FunctionSignature { name, parameters, required }
}

const COMMAND: &[&str] = &["cmd", "cwd", "runas", "shell", "env", "timeout", "python_shell", "ignore_retcode"];

/// Functions that the agent runs, for `fleetd call` and for templates.
pub const HOST_FUNCTIONS: &[FunctionSignature] = &[
    function("cmd.has_exec", &["cmd"], 1),
    function("cmd.retcode", COMMAND, 1),
    function("cmd.run", COMMAND, 1),
    function("cmd.run_all", COMMAND, 1),
    function("cmd.shell", COMMAND, 1),
    function("cmd.which", &["cmd"], 1),
    function("file.directory_exists", &["path"], 1),
    function("file.file_exists", &["path"], 1),
    function("pkg.version", &["name"], 1),
    function("test.ping", &[], 0),
    function("user.info", &["name"], 1),
];

/// Functions of `fleetd call` that need the fleet directory.
pub const FLEET_FUNCTIONS: &[FunctionSignature] = &[
    function("grains.items", &[], 0),
    function("pillar.get", &["key", "default"], 1),
    function("pillar.items", &["pillar"], 0),
    function("state.apply", &["mods", "test", "pillar"], 0),
    function("state.highstate", &["test", "pillar"], 0),
    function("state.show_low_sls", &["mods", "pillar"], 1),
    function("state.show_lowstate", &["pillar"], 0),
    function("state.show_states", &["pillar"], 0),
    function("state.show_top", &["pillar"], 0),
    function("state.sls", &["mods", "test", "pillar"], 1),
];

impl FunctionSignature {
    pub fn find_on_host(name: &str) -> Option<&'static Self> {
        HOST_FUNCTIONS.iter().find(|signature| signature.name == name)
    }

    pub fn find(name: &str) -> Result<&'static Self, String> {
        let all = || HOST_FUNCTIONS.iter().chain(FLEET_FUNCTIONS);
        all().find(|signature| signature.name == name).ok_or_else(|| {
            format!("`{name}` is not a function; {}", did_you_mean(name, all().map(|signature| signature.name)))
        })
    }

    /// Names the positional arguments, and refuses those that are missing, doubled or unknown.
    pub fn bind(&self, call: &Call) -> Result<JsonMap, String> {
        let name = self.name;
        if call.args.len() > self.parameters.len() {
            return Err(format!("{name} takes at most {} arguments, not {}", self.parameters.len(), call.args.len()));
        }
        let mut bound: JsonMap = self.parameters.iter().map(|name| name.to_string()).zip(call.args.clone()).collect();
        for (key, value) in &call.kwargs {
            if !self.parameters.contains(&key.as_str()) {
                return Err(format!("{name} has no argument `{key}`; {}", did_you_mean(key, self.parameters)));
            }
            if bound.insert(key.clone(), value.clone()).is_some() {
                return Err(format!("{name} got `{key}` twice"));
            }
        }
        match self.parameters[..self.required].iter().find(|parameter| !bound.contains_key(**parameter)) {
            Some(missing) => Err(format!("{name} needs the argument `{missing}`")),
            None => Ok(bound),
        }
    }
}
