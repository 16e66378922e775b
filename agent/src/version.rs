//! What the agent says about a request that it does not know.

/// A later server may know more than this agent does.
pub(crate) fn too_old() -> String {
    format!("the agent has version {}; if the server's is later, run `fleetd upgrade-agents`", fleetd_shared::VERSION)
}
