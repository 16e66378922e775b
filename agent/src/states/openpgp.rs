//! Just enough OpenPGP to store a repository's key, on a machine that may have no gpg.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use fleetd_shared::digest::hex;
use fleetd_shared::hashing::Algorithm;

pub(super) fn without_armour(key: Vec<u8>) -> Result<Vec<u8>> {
    let text = String::from_utf8_lossy(&key);
    if !text.contains("-----BEGIN PGP") {
        // Every OpenPGP packet starts with this bit, and no error page does.
        ensure!(key.first().is_some_and(|byte| byte & 0x80 > 0), "the key is not an OpenPGP key");
        return Ok(key);
    }
    let mut packets = Vec::new();
    for block in text.split("-----BEGIN PGP").skip(1) {
        let lines = block.lines().skip(1).map(str::trim).take_while(|line| !line.starts_with(['=', '-']));
        let digits: String = lines.filter(|line| !line.contains(':')).collect();
        packets.extend(BASE64_STANDARD.decode(digits).context("the key's text is damaged")?);
    }
    Ok(packets)
}

/// The version 4 fingerprint of each primary key. `None` if the packets are damaged.
pub(super) fn primary_fingerprints(mut packets: &[u8]) -> Option<Vec<String>> {
    const PUBLIC_KEY: u8 = 6;
    let number = |bytes: &[u8]| bytes.iter().fold(0, |number, byte| number << 8 | usize::from(*byte));
    let mut fingerprints = Vec::new();
    while let [head, rest @ ..] = packets {
        let (tag, length, start) = match (head & 0x40 > 0, head & 3, usize::from(*rest.first()?)) {
            (false, size @ ..3, _) => (head >> 2 & 15, number(rest.get(..1 << size)?), 1 << size),
            (true, _, first @ ..192) => (head & 63, first, 1),
            (true, _, 192..224) => (head & 63, number(rest.get(..2)?) - (192 << 8) + 192, 2),
            (true, _, 255) => (head & 63, number(rest.get(1..5)?), 5),
            _ => return None,
        };
        let body;
        (body, packets) = rest.get(start..)?.split_at_checked(length)?;
        if tag == PUBLIC_KEY {
            let framed = [&[0x99][..], &u16::try_from(length).ok()?.to_be_bytes(), body].concat();
            fingerprints.push(hex(&Algorithm::Sha1.of(&framed)));
        }
    }
    Some(fingerprints)
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "-----BEGIN PGP PUBLIC KEY BLOCK-----\nComment: a\n\n\
                       mDMEay5GORYJKwYBBAHaRw8BAQdAKtCt8uwUisNXIEk0mbmccpysmhFbFjBjs39n\n5ahwyui0AXQ=\n=oj7m\n-----END PGP";

    #[test]
    fn a_key_has_the_fingerprint_that_gpg_shows() {
        let packets = without_armour(KEY.into()).unwrap();
        assert_eq!(primary_fingerprints(&packets).unwrap(), ["6f9e8220d76016e0a1625b41d591bf1f10c40074"]);
        assert_eq!(primary_fingerprints(&packets[..40]), None);
    }

    #[test]
    fn fuzzing_keys() {
        let read = |key: &[u8]| primary_fingerprints(&without_armour(key.into()).ok()?);
        fleetd_fuzz::bytes(&[KEY.into(), without_armour(KEY.into()).unwrap()], |key| read(key).is_some());
    }
}
