//! The functions that fleetd has, and their arguments. The compiler, the agent and the manual all read this table.

mod functions;

use serde_json::Value;

pub use self::functions::{FLEET_FUNCTIONS, FunctionSignature, HOST_FUNCTIONS, MINE_GET};
use crate::state::scalar_text;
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
