//! The fleet's private keys. All servers have the same ones. During a rotation, a file holds several, the newest first.

use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, ensure};
use fleetd_provision::providers::SshKey;
use fleetd_shared::identity::{Fingerprint, Identity};
use fleetd_shared::secret::Secret;
use fleetd_shared::sync::lock;
use fleetd_shared::{fs, limits};
use fleetd_store::{KEYRING, Record, Store, StoreError, Table, Touched};
use serde::{Deserialize, Serialize};

use crate::api::RotatedKey;
use crate::error::{Error, Result};
use crate::secrets::SecretsKey;

const SERVER: &str = "server.key";
const SECRETS: &str = "secrets.key";
const HTTPS: &str = "https.key";
const SSH: &str = "ssh.key";
const PEM_END: &str = "-----END PRIVATE KEY-----";

/// It is stored as it is, so that the usual tools can read it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct KeyFile(String);

impl Record for KeyFile {
    type Key = String;
    const TABLE: &'static str = KEYRING;

    fn encode(&self) -> Result<Vec<u8>, StoreError> {
        Ok(self.0.clone().into())
    }

    fn decode(_: &str, bytes: &[u8]) -> Result<Self, StoreError> {
        Ok(Self(String::from_utf8_lossy(bytes).into()))
    }
}

pub(crate) struct Keys {
    files: [Option<Arc<KeyFile>>; 2],
    /// Never empty.
    pub identities: Vec<Identity>,
    pub secrets: Arc<SecretsKey>,
}

impl Keys {
    fn read(files: [Option<Arc<KeyFile>>; 2]) -> anyhow::Result<Self> {
        let [server, secrets] = files.each_ref().map(|file| file.as_ref().map_or("", |file| file.0.as_str()));
        let blocks = server.split_inclusive(PEM_END).filter(|block| !block.trim().is_empty());
        let identities = blocks.map(Identity::from_pem).collect::<Result<Vec<_>, _>>().unwrap_or_default();
        ensure!(!identities.is_empty(), "{SERVER} in the data folder is not a private key; restore it");
        let secrets = SecretsKey::parse(secrets);
        let secrets =
            secrets.with_context(|| format!("{SECRETS} in the data folder holds no age identity; restore it"))?;
        Ok(Self { identities, secrets: Arc::new(secrets), files })
    }

    /// The one that agents are to pin.
    pub fn current(&self) -> Fingerprint {
        self.identities[0].fingerprint()
    }

    pub fn former(&self) -> Vec<Fingerprint> {
        self.identities[1..].iter().map(Identity::fingerprint).collect()
    }
}

pub(crate) struct Keyring {
    files: Table<KeyFile>,
    read: Mutex<Arc<Keys>>,
}

fn new_key(kind: RotatedKey) -> Secret {
    match kind {
        RotatedKey::Server => Identity::generate().pem(),
        RotatedKey::Secrets => SecretsKey::generate().text(),
    }
}

async fn get_or_add(files: &Table<KeyFile>, name: &str, new: &str) -> Result<Secret> {
    let keep = |slot: &mut Option<KeyFile>| Secret::new(&slot.get_or_insert_with(|| KeyFile(new.into())).0);
    Ok(files.update(&name.into(), keep).await?)
}

impl Keyring {
    /// Makes the keys that are missing.
    pub async fn load(store: &Store) -> anyhow::Result<Self> {
        let files = Table::load(store).await?;
        for (name, kind) in [(SERVER, RotatedKey::Server), (SECRETS, RotatedKey::Secrets)] {
            get_or_add(&files, name, new_key(kind).expose()).await?;
        }
        let keys = Keys::read([files.get(SERVER), files.get(SECRETS)])?;
        Ok(Self { files, read: Mutex::new(Arc::new(keys)) })
    }

    pub fn keys(&self) -> Arc<Keys> {
        let mut read = lock(&self.read);
        let files = [self.files.get(SERVER), self.files.get(SECRETS)];
        if files != read.files {
            match Keys::read(files) {
                Ok(keys) => *read = Arc::new(keys),
                Err(error) => log::error!("{error}"),
            }
        }
        read.clone()
    }

    pub fn watch(&self) -> Arc<Touched<String>> {
        self.files.watch()
    }

    /// Browsers take no Ed25519, so HTTPS has a key of its own.
    pub async fn https_key(&self) -> anyhow::Result<rcgen::KeyPair> {
        let pem = get_or_add(&self.files, HTTPS, &rcgen::KeyPair::generate()?.serialize_pem()).await?;
        rcgen::KeyPair::from_pem(pem.expose())
            .with_context(|| format!("{HTTPS} in the data folder is not a private key; delete it to get a new one"))
    }

    /// `ssh` reads its key from a file, so each server keeps a copy in `folder`.
    pub async fn ssh_key(&self, folder: &Path) -> anyhow::Result<SshKey> {
        let own = SshKey::load_or_create(folder).await?;
        let text = fs::if_exists(std::fs::read_to_string(own.private_path()))?;
        let shared = match &text {
            Some(text) => Some(get_or_add(&self.files, SSH, text).await?),
            None => self.files.get(SSH).map(|file| Secret::new(&file.0)),
        };
        match shared.filter(|shared| Some(shared.expose()) != text.as_deref()) {
            Some(shared) => fs::write_atomic(&own.private_path(), shared.expose().as_bytes(), 0o600)?,
            None => return Ok(own),
        }
        Ok(SshKey::load_or_create(folder).await?)
    }

    pub async fn add(&self, kind: RotatedKey) -> Result<()> {
        let (keys, new) = (self.keys(), new_key(kind));
        let (name, held) = match kind {
            RotatedKey::Server => (SERVER, keys.identities.len()),
            RotatedKey::Secrets => (SECRETS, keys.secrets.former_recipients().len() + 1),
        };
        if held >= limits::KEYS_HELD {
            return Err(Error::conflict(format!("{held} keys are held"), "end the earlier rotations with --finish"));
        }
        let prepend = |slot: &mut Option<KeyFile>| slot.iter_mut().for_each(|file| file.0.insert_str(0, new.expose()));
        Ok(self.files.update(&name.into(), prepend).await?)
    }

    /// Keeps only the current key of `seen`, unless there has been another rotation since.
    pub async fn drop_former(&self, kind: RotatedKey, seen: &Keys) -> Result<()> {
        let (name, before, current) = match kind {
            RotatedKey::Server => (SERVER, &seen.files[0], seen.identities[0].pem()),
            RotatedKey::Secrets => (SECRETS, &seen.files[1], seen.secrets.text()),
        };
        let replace = |slot: &mut Option<KeyFile>| {
            (slot.as_ref() == before.as_deref()).then(|| *slot = Some(KeyFile(current.expose().into())))
        };
        let replaced = self.files.update(&name.into(), replace).await?;
        replaced.ok_or_else(|| Error::conflict("the key was rotated again meanwhile", "run this again"))
    }
}
