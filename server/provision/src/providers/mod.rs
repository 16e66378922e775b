//! Providers: the only code that speaks to a hypervisor.

pub mod local;
pub mod proxmox;

use std::collections::BTreeSet;

use async_trait::async_trait;

use crate::first_boot::Invitation;
use crate::plan::Survey;
use crate::vm::{Step, Vm};

#[derive(Debug, thiserror::Error)]
pub enum ProviderError {
    /// A lock, a time-out or a lost connection. Taking the step again may work.
    #[error("{0}")]
    Transient(String),
    /// Someone else took the id that was reserved.
    #[error("the vmid {0} was taken by another VM")]
    IdTaken(u32),
    #[error("{0}")]
    Failed(String),
    /// A site's settings are wrong. The message is `cause; next step`.
    #[error("{message}")]
    Misconfigured { setting: Setting, message: String },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Setting {
    Url,
    Token,
    Snippets,
}

impl From<std::io::Error> for ProviderError {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// What only some steps need.
#[derive(Default)]
pub struct StepInput {
    /// For `Reserve`: the ids that other VMs of ours hold, though they may not exist yet.
    pub reserved: BTreeSet<u32>,
    /// For `Seed`, unless the VM has no agent.
    pub invitation: Option<Invitation>,
    /// For `Configure`: tags that were declared once and are not now.
    pub dropped_tags: BTreeSet<String>,
}

#[async_trait]
pub trait Provider: Send + Sync {
    /// Looks, and changes nothing. `templates` are those whose details are wanted.
    async fn survey(&self, vms: &[&Vm], templates: &BTreeSet<&str>) -> Result<Survey, ProviderError>;

    /// Takes one step, and notes in `vm` what it learned. Taking it twice does no harm.
    async fn take(&self, step: Step, vm: &mut Vm, input: &StepInput) -> Result<(), ProviderError>;
}
