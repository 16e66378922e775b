//! Reads a cloud-init seed from the root directory of an ISO 9660 image.

use crate::Seed;

const SECTOR: usize = 2048;

/// `None` unless the image is labelled `cidata`.
pub(crate) fn seed(image: &[u8]) -> Option<Seed> {
    let descriptor = image.get(16 * SECTOR..17 * SECTOR).filter(|sector| sector.starts_with(b"\x01CD001"))?;
    if !descriptor[40..72].trim_ascii_end().eq_ignore_ascii_case(b"cidata") {
        return None;
    }
    let root = extent(image, &descriptor[156..190])?;
    let text = |name: &str| {
        let record = root.chunks(SECTOR).flat_map(records).find(|record| is_named(record, name));
        String::from_utf8_lossy(record.and_then(|record| extent(image, record)).unwrap_or_default()).into_owned()
    };
    Some(Seed { user_data: text("user-data"), meta_data: text("meta-data"), network_config: text("network-config") })
}

/// Each record starts with its length and stays within its sector, the rest of which is zeros.
fn records(mut sector: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (record, rest) = sector.split_at_checked(usize::from(*sector.first().filter(|length| **length > 33)?))?;
        sector = rest;
        Some(record)
    })
}

/// As Linux shows it: in lower case, and without the version or a final dot.
fn is_named(record: &[u8], name: &str) -> bool {
    let stored = String::from_utf8_lossy(record.get(33..33 + usize::from(record[32])).unwrap_or_default());
    stored.trim_end_matches(";1").trim_end_matches('.').eq_ignore_ascii_case(name)
}

fn extent<'a>(image: &'a [u8], record: &[u8]) -> Option<&'a [u8]> {
    let number = |at: usize| Some(u32::from_le_bytes(*record.get(at..)?.first_chunk()?) as usize);
    image.get(number(2)? * SECTOR..)?.get(..number(10)?)
}
