//! Keeps one address from taking all of a listener's slots.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use fleetd_shared::limits;
use fleetd_shared::sync::lock;

/// How many slots each address holds.
#[derive(Clone, Default)]
pub(crate) struct AddressLimits(Arc<Mutex<HashMap<IpAddr, usize>>>);

/// Given back when it is dropped.
pub(crate) struct AddressSlot(AddressLimits, IpAddr);

impl AddressLimits {
    pub fn held_by(&self, address: IpAddr) -> usize {
        lock(&self.0).get(&address).copied().unwrap_or(0)
    }

    /// Loopback is not limited: it is this machine, or a proxy that speaks for many.
    pub fn take(&self, address: IpAddr) -> Option<AddressSlot> {
        self.take_within(address, limits::SLOTS_PER_ADDRESS)
    }

    pub fn take_within(&self, address: IpAddr, limit: usize) -> Option<AddressSlot> {
        let mut held = lock(&self.0);
        let count = held.entry(address).or_default();
        (*count < limit || address.is_loopback()).then(|| {
            *count += 1;
            AddressSlot(self.clone(), address)
        })
    }
}

impl Drop for AddressSlot {
    fn drop(&mut self) {
        let mut held = lock(&self.0.0);
        if let Some(count @ 2..) = held.remove(&self.1) {
            held.insert(self.1, count - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_gets_its_share_and_no_more() {
        let (shares, greedy) = (AddressLimits::default(), [192, 0, 2, 1].into());
        let held: Vec<AddressSlot> = std::iter::from_fn(|| shares.take(greedy)).take(1000).collect();
        assert_eq!(held.len(), limits::SLOTS_PER_ADDRESS);
        assert!(shares.take([192, 0, 2, 2].into()).is_some());
        drop(held);
        assert!(lock(&shares.0).is_empty());
    }
}
