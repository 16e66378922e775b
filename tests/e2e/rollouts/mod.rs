//! Changes that the server takes through the fleet, a batch at a time.

pub mod crashes;
mod health_gate;
mod interruptions;
mod sequence;
pub mod service;
mod steering;
