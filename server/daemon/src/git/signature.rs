//! Whether a webhook's request comes from someone who has its secret. The body is only signed, and never read.

use axum::http::HeaderMap;
use base64::prelude::{BASE64_STANDARD, Engine};
use fleetd_shared::digest::hex;
use fleetd_shared::secret::Secret;
use ring::hmac::{self, HMAC_SHA256, Key};

/// A request's claim to know the secret, which is checked as the body arrives.
pub(crate) enum Signature {
    /// GitHub's, Gitea's and Forgejo's way: the HMAC of the body, in hex.
    Hex { claimed: String, mac: hmac::Context },
    /// GitLab's signing token: the HMAC of an id, a time and the body, in base64. There may be several.
    Standard { claimed: String, mac: hmac::Context },
    /// GitLab's secret token, which is the secret itself.
    Token { is_right: bool },
}

impl Signature {
    pub fn of(headers: &HeaderMap, secret: &Secret) -> Option<Self> {
        let header = |name: &str| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let mac_with = |key: &[u8]| hmac::Context::with_key(&Key::new(HMAC_SHA256, key));
        let secret = secret.expose();

        if let Some(claimed) =
            ["x-hub-signature-256", "x-forgejo-signature", "x-gitea-signature"].into_iter().find_map(header)
        {
            let claimed = claimed.trim_start_matches("sha256=").to_lowercase();
            return Some(Self::Hex { claimed, mac: mac_with(secret.as_bytes()) });
        }
        if let (Some(claimed), Some(key)) = (header("webhook-signature"), secret.strip_prefix("whsec_")) {
            let mut mac = mac_with(&BASE64_STANDARD.decode(key).ok()?);
            mac.update(format!("{}.{}.", header("webhook-id")?, header("webhook-timestamp")?).as_bytes());
            return Some(Self::Standard { claimed: claimed.into(), mac });
        }
        Some(Self::Token { is_right: is_same(&header("x-gitlab-token")?, secret) })
    }

    pub fn update(&mut self, body: &[u8]) {
        if let Self::Hex { mac, .. } | Self::Standard { mac, .. } = self {
            mac.update(body);
        }
    }

    pub fn holds(self) -> bool {
        match self {
            Self::Hex { claimed, mac } => is_same(&claimed, &hex(mac.sign().as_ref())),
            Self::Standard { claimed, mac } => {
                let expected = format!("v1,{}", BASE64_STANDARD.encode(mac.sign()));
                claimed.split(' ').any(|one| is_same(one, &expected))
            }
            Self::Token { is_right } => is_right,
        }
    }
}

/// In constant time, which `verify` keeps to. The key needs no secrecy for that.
fn is_same(claimed: &str, expected: &str) -> bool {
    let key = Key::new(HMAC_SHA256, b"");
    hmac::verify(&key, expected.as_bytes(), hmac::sign(&key, claimed.as_bytes()).as_ref()).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_right(headers: &[(&'static str, &str)], secret: &str, body: &str) -> bool {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        Signature::of(&headers, &Secret::new(secret)).is_some_and(|mut signature| {
            body.as_bytes().chunks(3).for_each(|piece| signature.update(piece));
            signature.holds()
        })
    }

    /// The signatures were made with `openssl dgst -sha256 -hmac key`, and `a2V5` is `key` in base64.
    #[test]
    fn each_hosts_signature_holds_only_for_its_secret_and_its_body() {
        const HEX: &str = "06946b018d54bfb6f67bda551a8c7fa75a33a5f487f84cf7ebfa75bf660a2ce9";
        let standard = [
            ("webhook-id", "7"),
            ("webhook-timestamp", "9"),
            ("webhook-signature", "v1,old v1,OvJ8OVs/mCqFAF/DWrJTLBif7JzuvSZXfOORccXZy2E="),
        ];
        for (headers, secret, other) in [
            (&[("x-hub-signature-256", &*format!("sha256={HEX}"))][..], "key", "other"),
            (&[("x-gitea-signature", HEX)], "key", "other"),
            (&[("x-forgejo-signature", HEX)], "key", "other"),
            (&standard, "whsec_a2V5", "whsec_b3RoZXI="),
        ] {
            assert!(is_right(headers, secret, "a push"), "{headers:?}");
            assert!(!is_right(headers, other, "a push") && !is_right(headers, secret, "another"), "{headers:?}");
        }
        assert!(is_right(&[("x-gitlab-token", "key")], "key", ""));
        for headers in [&[("x-gitlab-token", "ke")][..], &[("x-gitlab-token", "")], &[("x-gitea-signature", "")], &[]] {
            assert!(!is_right(headers, "key", ""), "{headers:?}");
        }
    }
}
