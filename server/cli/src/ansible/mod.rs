//! For those who keep their playbooks: the inventory, and the runs that `apply` makes.

pub mod inventory;
pub mod play;
