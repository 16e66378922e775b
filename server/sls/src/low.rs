//! Ordered states in the shape of Salt's `state.show_lowstate`.

use fleetd_shared::diagnostic::Diagnostic;
use serde_json::{Value, json};

use crate::Data;
use crate::order::{Ordered, STEPS};

pub(crate) fn chunk(Ordered { declaration: state, order, prereq, .. }: &Ordered) -> Result<Value, Diagnostic> {
    let mut chunk = json!({"state": state.module, "name": state.name, "__sls__": state.sls, "__env__": "base"});
    if !state.included_from.is_empty() {
        chunk["__sls_included_from__"] = json!(state.included_from);
    }
    chunk["__id__"] = json!(state.id);
    for (name, argument) in state.arguments.iter().filter(|(name, _)| *name != "name" && *name != "state") {
        chunk[name] = Data::from_node(&argument.value)?.to_json();
    }
    chunk["order"] = if order % STEPS == 0 { json!(order / STEPS) } else { json!(*order as f64 / STEPS as f64) };
    for (flag, _) in
        [("__prerequiring__", prereq.asks), ("__prereq__", prereq.is_asked)].into_iter().filter(|(_, is_set)| *is_set)
    {
        chunk[flag] = true.into();
    }
    chunk["fun"] = json!(state.function);
    Ok(chunk)
}
