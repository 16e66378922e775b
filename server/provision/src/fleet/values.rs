//! Kinds of value that both a VM's fields and the providers' settings have.

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::names::{NAME_RULE, is_name};
use fleetd_shared::units::{MIB, Size};

/// The rule for the names of storages, nodes and bridges, which go into URLs and property strings.
pub(crate) fn plain_name(text: &str) -> Result<String, Problem> {
    if is_name(text) {
        return Ok(text.into());
    }
    Err(Problem::new(format!("`{text}` is not a name that a hypervisor allows")).next(NAME_RULE))
}

/// Like `prod`, or `prod/web` for one within another.
pub(crate) fn pool_name(text: &str) -> Result<String, Problem> {
    text.split('/').try_for_each(|part| plain_name(part).map(drop)).map(|()| text.into())
}

pub(crate) fn whole_number(text: &str, least: u32, most: u32) -> Result<u32, Problem> {
    let number = text.parse().ok().filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| {
        Problem::new(format!("`{text}` is not a valid number here"))
            .next(format!("use a whole number from {least} to {most}"))
    })
}

/// Rounded up to whole MiB.
pub(super) fn size(text: &str, bare_unit: u64, least: u64) -> Result<Size, Problem> {
    const MOST: u64 = 1 << 50;
    match Size::parse(text, bare_unit)? {
        size if size.0 < least => Err(Problem::new(format!("{size} is too small")).next("add a unit, like 2GiB")),
        size if size.0 > MOST => Err(Problem::new(format!("{size} is too large")).next("add a unit, like 20GiB")),
        size => Ok(Size(size.0.next_multiple_of(MIB))),
    }
}

/// Bytes each second, like `50MiB/s`, rounded up to whole KiB. A bare number is MiB, and 0 is no limit.
pub(super) fn rate(text: &str) -> Result<Size, Problem> {
    const MOST: u64 = 1 << 40;
    let amount = text.trim().trim_end_matches("/s");
    // `Mb` and `Mbit` are an eighth of what they would be taken for.
    let may_be_bits = amount.ends_with('b') && amount.contains(char::is_uppercase);
    match Size::parse(amount, MIB) {
        Ok(rate) if rate.0 <= MOST && !may_be_bits => Ok(Size(rate.0.next_multiple_of(1024))),
        _ => Err(Problem::new(format!("`{text}` is not a rate in bytes")).next("write it like 50MiB/s; 0 is no limit")),
    }
}
