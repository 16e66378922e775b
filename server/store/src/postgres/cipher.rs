//! Everything that goes into the database is encrypted, and bound to its place. So a dump gives away only names, and
//! whoever can write to the database cannot make up a key or a token.

use std::path::Path;

use fleetd_shared::digest::{Digest, hex, random};
use fleetd_shared::fs;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use crate::{Result, StoreError};

pub(super) struct Cipher(LessSafeKey);

impl Cipher {
    /// The file has 64 hex digits.
    pub fn load_or_create(path: &Path) -> Result<Self> {
        let bytes = fs::read_or_create(path, || format!("{}\n", hex(&random::<32>())).into())?;
        let key = fleetd_shared::text::decode(&bytes).ok().and_then(|text| text.parse::<Digest>().ok());
        let key = key.and_then(|key| UnboundKey::new(&AES_256_GCM, key.as_bytes()).ok());
        key.map(|key| Self(LessSafeKey::new(key))).ok_or_else(|| {
            StoreError::Unfit(format!("{} is not a store's key; copy it again from another server", path.display()))
        })
    }

    /// The text and its tag, followed by the nonce.
    pub fn seal(&self, place: &str, mut bytes: Vec<u8>) -> Vec<u8> {
        let nonce = random::<NONCE_LEN>();
        let sealed = self.0.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(place), &mut bytes);
        sealed.expect("nothing that is stored comes near AES-GCM's limit");
        bytes.extend(nonce);
        bytes
    }

    pub fn open(&self, place: &str, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
        let length = bytes.split_last_chunk_mut::<NONCE_LEN>().and_then(|(sealed, nonce)| {
            Some(self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(place), sealed).ok()?.len())
        });
        let cause = || "it was not written with this store's key".into();
        bytes.truncate(length.ok_or_else(|| StoreError::Damaged { name: place.into(), cause: cause() })?);
        Ok(bytes)
    }
}
