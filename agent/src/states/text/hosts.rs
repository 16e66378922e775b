//! /etc/hosts. A line that gains or loses a name keeps its spacing, its other names and its comment.

use std::net::IpAddr;
use std::ops::Range;

use anyhow::Result;

use super::{pve_section, with_lines, word_places};

/// A line's address, and where its names are.
fn split(line: &str) -> Option<(IpAddr, Vec<Range<usize>>)> {
    let mut places = word_places(line.split('#').next()?);
    let address = line[places.next()?].parse().ok()?;
    Some((address, places.collect()))
}

/// Which of a line's names this one is. Resolvers take a name in any case.
fn position(line: &str, names: &[Range<usize>], name: &str) -> Option<usize> {
    names.iter().position(|place| line[place.clone()].eq_ignore_ascii_case(name))
}

pub(crate) fn add(text: &str, address: IpAddr, name: &str, comment: Option<&str>) -> Result<String> {
    with_lines(text, |lines| {
        let names_at = |at: usize| {
            let (own, names) = split(&lines[at])?;
            (own == address && !names.is_empty()).then_some((at, names))
        };
        // Proxmox writes its section anew at each start of a container, so nothing is added there.
        let section = pve_section::section(lines).unwrap_or_default();
        let (in_section, of_address): (Vec<_>, Vec<_>) =
            (0..lines.len()).filter_map(names_at).partition(|(at, _)| section.contains(at));
        let section_has = |name| in_section.iter().any(|(at, names)| position(&lines[*at], names, name).is_some());
        if section_has(name) {
            return Ok(());
        }
        // It also drops its own line for localhost once another line has that address.
        let repeats_localhost = section_has("localhost");
        let with_name = of_address.iter().find(|(at, names)| position(&lines[*at], names, name).is_some());
        let (at, is_alone) = match (with_name, of_address.first()) {
            (Some((at, names)), _) => (*at, names.len() == 1),
            (None, Some((at, names))) => {
                lines[*at].insert_str(names[names.len() - 1].end, &format!(" {name}"));
                (*at, false)
            }
            (None, None) if repeats_localhost => {
                lines.push(format!("{address}\t\tlocalhost {name}"));
                (lines.len() - 1, false)
            }
            (None, None) => {
                lines.push(format!("{address}\t\t{name}"));
                (lines.len() - 1, true)
            }
        };
        if let Some(comment) = comment {
            set_comment(&mut lines[at], comment, is_alone);
        }
        Ok(())
    })
}

/// The comment of a line that has further names may be about those, and stays.
fn set_comment(line: &mut String, comment: &str, is_alone: bool) {
    match line.split_once('#') {
        None => *line = format!("{}\t\t# {comment}", line.trim_end()),
        Some((entry, present)) if is_alone && present.trim() != comment.trim() => *line = format!("{entry}# {comment}"),
        Some(_) => {}
    }
}

/// Takes the name away from the addresses that `is_unwanted` picks. A line with no name left goes.
pub(crate) fn remove(text: &str, name: &str, is_unwanted: impl Fn(IpAddr) -> bool) -> Result<String> {
    let keep_without_name = |line: &mut String| {
        while let Some((_, names)) = split(line).filter(|(address, _)| is_unwanted(*address)) {
            match position(line, &names, name) {
                None => break,
                Some(_) if names.len() == 1 => return false,
                Some(0) => line.replace_range(names[0].start..names[1].start, ""),
                Some(index) => line.replace_range(names[index - 1].end..names[index].end, ""),
            }
        }
        true
    };
    with_lines(text, |lines| {
        lines.retain_mut(keep_without_name);
        Ok(())
    })
}
