//! A user's file, written back the way that it was saved: its encoding, line endings, mode and owner.

use std::io::Write;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use anyhow::{Result, bail};
use fleetd_shared::fs::{self, StagedFile};
use fleetd_shared::limits;

const NEW_FILE_MODE: u32 = 0o644;

/// `text`, whose lines end in `\n`, in the style of `original`.
pub fn encode_like(original: &[u8], text: &str) -> Vec<u8> {
    let utf16 = |read: fn([u8; 2]) -> u16, write: fn(u16) -> [u8; 2]| {
        let units: Vec<u16> = original.as_chunks().0.iter().copied().map(read).collect();
        with_marks_of(&String::from_utf16_lossy(&units), text).encode_utf16().flat_map(write).collect()
    };
    match original {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes, u16::to_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes, u16::to_be_bytes),
        _ => with_marks_of(&String::from_utf8_lossy(original), text).into(),
    }
}

/// The lines before and after the change keep their own endings, and the others get that of the first line.
fn with_marks_of(original: &str, text: &str) -> String {
    let (mark, mut rest) = original.strip_prefix('\u{feff}').map_or(("", original), |rest| ("\u{feff}", rest));
    let mut old = Vec::new();
    while let Some(end) = rest.find(['\r', '\n']) {
        let next = end + if rest[end..].starts_with("\r\n") { 2 } else { 1 };
        old.push((&rest[..end], &rest[end..next]));
        rest = &rest[next..];
    }
    let usual = old.first().map_or("\n", |(_, ending)| ending);
    let mut new: Vec<(&str, &str)> = text.split('\n').map(|line| (line, usual)).collect();
    let unended = new.pop().map_or("", |(line, _)| line);
    let is_same = |(new, old): &(&mut (&str, &str), &(&str, &str))| new.0 == old.0;
    new.iter_mut().rev().zip(old.iter().rev()).take_while(is_same).for_each(|(new, old)| new.1 = old.1);
    new.iter_mut().zip(&old).take_while(is_same).for_each(|(new, old)| new.1 = old.1);
    [mark].into_iter().chain(new.into_iter().flat_map(<[&str; 2]>::from)).chain([unended]).collect()
}

pub fn read(file: &Path) -> Result<Option<Vec<u8>>> {
    fs::if_exists(fs::read_limited(file, limits::TEXT))
        .map_err(|error| crate::exit::bad_input(fs::at(file, "read", error).to_string()))
}

/// Replaces the file, or what it links to, if it still holds `before`.
pub fn replace(file: &Path, before: Option<&[u8]>, after: &[u8]) -> Result<()> {
    if read(file)?.as_deref() != before {
        bail!("{} changed meanwhile, and was left alone; run the command again", file.display());
    }
    let write = || {
        let real = fs::if_exists(file.canonicalize())?.map_or_else(|| std::path::absolute(file), Ok)?;
        let folder = real.parent().unwrap_or(&real);
        std::fs::create_dir_all(folder)?;
        let mut staged = StagedFile::new(folder)?;
        staged.file().write_all(after)?;
        let metadata = fs::if_exists(real.metadata())?;
        if let Some(metadata) = &metadata {
            // Only root may give a file away, but a member may keep its group.
            let _ = fchown(&*staged.file(), None, Some(metadata.gid()));
            let _ = fchown(&*staged.file(), Some(metadata.uid()), None);
        }
        staged.commit(&real, metadata.map_or(NEW_FILE_MODE, |metadata| metadata.mode() & 0o7777))
    };
    Ok(write().map_err(|error| fs::at(file, "write", error))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_keeps_its_encoding_and_its_line_endings() {
        assert_eq!(encode_like(b"\xef\xbb\xbfa\r\nb\nc\nd", "a\nb\nnew\nc\nd"), b"\xef\xbb\xbfa\r\nb\nnew\r\nc\nd");
        assert_eq!(encode_like(b"\xff\xfea\0\r\0\n\0", "b\n"), b"\xff\xfeb\0\r\0\n\0");
        assert_eq!(encode_like(b"", "a\n"), b"a\n");
    }
}
