//! `ha`.

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::yaml::Node;

use super::layers::Layers;
use super::schema::{HA, key_names};
use super::{plain_name, whole_number};
use crate::vm::{Ha, Power};

#[derive(Clone, Copy, PartialEq)]
enum State {
    Started,
    Stopped,
    Ignored,
}

/// With the power that its `state` stands for. Each key comes from the most specific layer that has it.
pub(super) fn read(layers: &Layers<'_>) -> Result<Option<(Ha, Power)>, Diagnostic> {
    let mut written = Vec::new();
    for layer in layers.until_unset("ha") {
        if layer.as_text().is_none() {
            layer.fields(&key_names(HA))?;
        } else if !layer.flag().map_err(|mistake| mistake.hint("write `true`, or a mapping like {nodes: [pve-01]}"))? {
            break;
        }
        written.push(layer);
    }
    if written.is_empty() {
        return Ok(None);
    }

    let field = |key: &str| written.iter().find_map(|layer| layer.get(key)).filter(|value| !value.is_null());
    let tries = |key| field(key).map(|node| node.read(|text| whole_number(text, 0, 100))).transpose();
    let states = [("started", State::Started), ("stopped", State::Stopped), ("ignored", State::Ignored)];
    let state = field("state").map(|state| state.choice(&states)).transpose()?.unwrap_or(State::Started);
    let nodes = field("nodes").into_iter().flat_map(Node::items).map(|node| node.read(plain_name));
    let usual = Ha::default();
    let ha = Ha {
        is_ignored: state == State::Ignored,
        nodes: nodes.collect::<Result<_, _>>()?,
        is_strict: field("strict").map(Node::flag).transpose()?.unwrap_or(false),
        max_restart: tries("max_restart")?.unwrap_or(usual.max_restart),
        max_relocate: tries("max_relocate")?.unwrap_or(usual.max_relocate),
    };
    if let Some(strict) = field("strict").filter(|_| ha.is_strict && ha.nodes.is_empty()) {
        return Err(strict.error("`strict` keeps a VM on its `nodes`, and there are none").hint("name them"));
    }
    Ok(Some((ha, if state == State::Stopped { Power::Stopped } else { Power::Running })))
}
