//! A provider that checks nothing: it answers each code with that code as the ID token, as often as it is asked.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rcgen::{KeyPair, PKCS_ED25519, SigningKey};
use reqwest::Url;
use serde_json::{Value, json};

pub struct Key(KeyPair);

impl Key {
    pub fn generate() -> Self {
        Self(KeyPair::generate_for(&PKCS_ED25519).unwrap())
    }

    pub fn sign(&self, claims: &Value) -> String {
        let signed = without_signature("EdDSA", claims);
        format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(self.0.sign(signed.as_bytes()).unwrap()))
    }

    fn as_set(&self) -> Value {
        json!({"keys": [{"kty": "OKP", "crv": "Ed25519", "x": BASE64_URL_SAFE_NO_PAD.encode(self.0.public_key_raw())}]})
    }
}

pub fn without_signature(algorithm: &str, claims: &Value) -> String {
    [&json!({"alg": algorithm}), claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".")
}

pub fn parameter(url: &str, name: &str) -> String {
    let url = Url::parse(url).unwrap();
    url.query_pairs().find(|(key, _)| key == name).unwrap_or_else(|| panic!("no {name} in {url}")).1.into()
}

/// It serves until the tests end.
pub struct CarelessProvider {
    pub issuer: String,
    pub key: Key,
    published: Arc<Mutex<Value>>,
}

impl CarelessProvider {
    pub fn start() -> Self {
        let (listener, key) = (TcpListener::bind("127.0.0.1:0").unwrap(), Key::generate());
        let issuer = format!("http://{}", listener.local_addr().unwrap());
        let published = Arc::new(Mutex::new(key.as_set()));
        let provider = Self { issuer: issuer.clone(), key, published: published.clone() };
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| drop(serve(&stream, &issuer, &published)));
        });
        provider
    }

    pub fn publish(&self, keys: Value) {
        *self.published.lock().unwrap() = keys;
    }

    /// Returns the former key.
    pub fn rotate(&mut self) -> Key {
        let former = std::mem::replace(&mut self.key, Key::generate());
        self.publish(self.key.as_set());
        former
    }
}

fn serve(mut stream: &TcpStream, issuer: &str, keys: &Mutex<Value>) -> std::io::Result<()> {
    let mut reader = BufReader::new(stream);
    let head: Vec<String> = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut form = String::new();
    reader.take(length.unwrap_or(0)).read_to_string(&mut form)?;
    let answer = match head.first().and_then(|line| line.split(' ').nth(1)) {
        Some("/keys") => keys.lock().unwrap().clone(),
        Some("/token") => {
            json!({"id_token": parameter(&format!("{issuer}?{form}"), "code"), "access_token": "a", "token_type": "bearer"})
        }
        _ => json!({
            "issuer": issuer,
            "authorization_endpoint": format!("{issuer}/authorize"),
            "token_endpoint": format!("{issuer}/token"),
            "jwks_uri": format!("{issuer}/keys"),
            "response_types_supported": ["code"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["EdDSA", "HS256", "none"],
        }),
    };
    let text = format!("HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n{answer}");
    stream.write_all(text.as_bytes())
}
