//! Whole pieces of text: at the end, at the start, or between two markers.

use anyhow::{Result, bail};

use super::{ended, finds, with_lines};
use crate::arguments::Arguments;

/// Whether the text has these lines one after the other.
fn has(text: &str, piece: &str, ignores_spaces: bool) -> bool {
    let lines = |text: &str| -> Vec<String> {
        let tidy = |line: &str| {
            if ignores_spaces { line.split_whitespace().collect::<Vec<_>>().join(" ") } else { line.into() }
        };
        text.lines().map(tidy).filter(|line| !ignores_spaces || !line.is_empty()).collect()
    };
    let wanted = lines(piece);
    wanted.is_empty() || lines(text).windows(wanted.len()).any(|window| window == wanted)
}

pub(crate) fn append(old: &str, pieces: &[String], ignores_spaces: bool) -> String {
    pieces.iter().fold(
        old.into(),
        |text, piece| if has(&text, piece, ignores_spaces) { text } else { ended(&text) + &ended(piece) },
    )
}

/// A header must be at the very start. Other text may be anywhere.
pub(crate) fn prepend(old: &str, pieces: &[String], is_header: bool) -> String {
    let front: String =
        pieces.iter().filter(|piece| is_header || !has(old, piece, true)).map(|piece| ended(piece)).collect();
    if old.starts_with(&front) { old.into() } else { front + old }
}

pub(crate) fn replace_between_markers(old: &str, content: &str, arguments: Arguments<'_>) -> Result<String> {
    let start = arguments.text_or("marker_start", "#-- start managed zone --");
    let end = arguments.text_or("marker_end", "#-- end managed zone --");
    let block = match arguments.optional_flag("append_newline") {
        Some(true) => format!("{content}\n{end}"),
        Some(false) => format!("{content}{end}"),
        None => ended(content) + &end,
    };
    with_lines(old, |lines| {
        if let Some(first) = lines.iter().position(|line| line.contains(&start)) {
            let Some((last, at)) = (first + 1..lines.len()).find_map(|last| Some((last, lines[last].find(&end)?)))
            else {
                bail!("the block that starts with `{start}` has no `{end}`");
            };
            let indent = Some(&lines[last][..at]).filter(|before| before.trim().is_empty()).unwrap_or_default();
            let closed = format!("{}{indent}{}", &block[..block.len() - end.len()], &lines[last][at..]);
            lines.splice(first + 1..=last, [closed]);
            return Ok(());
        }
        let near = |argument: &str| -> Result<Option<usize>> {
            let Some(pattern) = arguments.text(argument) else { return Ok(None) };
            Ok(lines
                .iter()
                .map(|line| finds(&pattern, line))
                .collect::<Result<Vec<_>>>()?
                .iter()
                .position(|found| *found))
        };
        let place = match (near("insert_before_match")?, near("insert_after_match")?) {
            _ if arguments.flag("prepend_if_not_found", false) => 0,
            _ if arguments.flag("append_if_not_found", false) => lines.len(),
            (Some(place), _) => place,
            (_, Some(place)) => place + 1,
            _ => bail!("the file has no `{start}`; set `append_if_not_found: True` to add the block"),
        };
        lines.insert(place, format!("{start}\n{block}"));
        Ok(())
    })
}
