//! What holds for every provider: one contract, and no knowledge of any of them outside its folder.

mod boundary;
pub mod contract;
pub mod direct;
