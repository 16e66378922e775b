//! Images that the server itself fetches, checks and unpacks, on their way to a hypervisor.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Duration;

use fleetd_shared::digest::{Content, hex};
use fleetd_shared::hashing::Algorithm;
use fleetd_shared::{limits, tls};
use tokio::io::AsyncWriteExt;

use super::ProviderError::{Failed, Transient};
use super::{Result, causes};
use crate::vm::{DiskFormat, Image};

const SILENCE: Duration = Duration::from_secs(60);
const XZ_MEMORY_KIB: u32 = 256 << 10;
const BLOCK: usize = 64 << 10;

/// An image as a hypervisor can read it. The file is read from its start.
pub(super) struct Unpacked {
    pub file: File,
    pub format: DiskFormat,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Compression {
    Xz,
    Gzip,
    Bzip2,
    Zstd,
}

/// Each with the ending of its files, and their first bytes.
const COMPRESSIONS: [(Compression, &str, &[u8]); 4] = [
    (Compression::Xz, ".xz", b"\xfd7zXZ"),
    (Compression::Gzip, ".gz", b"\x1f\x8b\x08"),
    (Compression::Bzip2, ".bz2", b"BZh"),
    (Compression::Zstd, ".zst", b"\x28\xb5\x2f\xfd"),
];

pub(super) fn is_named_as_compressed(path: &str) -> bool {
    COMPRESSIONS.iter().any(|(_, ending, _)| path.ends_with(ending))
}

/// Downloads an image that has a URL, or opens `file`. What is written has no name in `scratch`, so none is ever left.
pub(super) async fn fetch(image: &Image, file: Option<&Path>, scratch: &Path) -> Result<Unpacked> {
    let published = as_published(image, file, scratch).await?;
    let target = tempfile::tempfile_in(scratch)?;
    tokio::task::spawn_blocking(move || unpack(published, target)).await.map_err(io::Error::from)?
}

/// A container's template stays packed. Gives the ending that says how, like `tar.zst`.
pub(super) async fn fetch_archive(image: &Image, file: Option<&Path>, scratch: &Path) -> Result<(File, String)> {
    let mut published = as_published(image, file, scratch).await?;
    let head = head_of(&mut published)?;
    match COMPRESSIONS.iter().find(|(.., sign)| head.starts_with(sign)) {
        Some((_, ending, _)) => Ok((published, format!("tar{ending}"))),
        None => Err(Failed(format!("{image} is not a compressed tar archive, as a container's template must be"))),
    }
}

async fn as_published(image: &Image, file: Option<&Path>, scratch: &Path) -> Result<File> {
    fleetd_shared::fs::create_private_dir(scratch)?;
    match &image.url {
        Some(url) => download(url, image, tempfile::tempfile_in(scratch)?).await,
        None => open_checked(file.unwrap_or(Path::new("")), image).await,
    }
}

async fn download(url: &str, image: &Image, target: File) -> Result<File> {
    tls::install_provider();
    let failed = |error: reqwest::Error| match error.status() {
        Some(status) if status.is_client_error() => Failed(format!("{url} answered {status}; correct the `url`")),
        _ => Transient(format!("the server cannot download {url}: {}", causes(&error))),
    };
    let client = reqwest::Client::builder().connect_timeout(SILENCE).read_timeout(SILENCE);
    let client = client.timeout(limits::PROVIDER_TASK_TIME).build().map_err(failed)?;
    let mut answer = client.get(url).send().await.and_then(|answer| answer.error_for_status()).map_err(failed)?;
    let room = room_beside(&target)?;
    let mut file = tokio::fs::File::from_std(target);
    let mut hashing = Algorithm::with_hex_digits(image.checksum.len()).unwrap_or(Algorithm::Sha256).start();
    let (announced, mut size) = (answer.content_length().unwrap_or(0), 0);
    while let Some(piece) = answer.chunk().await.map_err(failed)? {
        size += piece.len() as u64;
        if size.max(announced) > room {
            return Err(too_large(room));
        }
        hashing.update(&piece);
        file.write_all(&piece).await?;
    }
    file.flush().await?;
    let (checksum, algorithm) = (hex(&hashing.finish()), image.algorithm());
    if checksum != image.checksum {
        return Err(Failed(format!(
            "checksum mismatch: {url} has the {algorithm} {checksum}; if its publisher says the same, correct `{algorithm}`"
        )));
    }
    Ok(file.into_std().await)
}

/// The store shares the server's disk, so an image may take only a part of what is free.
fn room_beside(file: &File) -> Result<u64> {
    let disk = nix::sys::statvfs::fstatvfs(file).map_err(io::Error::from)?;
    Ok(disk.blocks_available() * disk.fragment_size() / 10 * 9)
}

fn too_large(room: u64) -> super::ProviderError {
    Failed(format!(
        "the image needs more than the {} MiB that the server's data folder can spare; make room",
        room >> 20
    ))
}

/// A hypervisor takes whatever it is sent, so the server's copy is checked here.
async fn open_checked(path: &Path, image: &Image) -> Result<File> {
    let path = path.to_owned();
    let read = move || File::open(&path).and_then(|file| Ok((Content::read(&file)?, file)));
    match tokio::task::spawn_blocking(read).await.map_err(io::Error::from)? {
        Ok((content, file)) if content.digest.to_string() == image.checksum => Ok(file),
        _ => Err(Failed("the server's copy of the image is missing or damaged; publish it again".into())),
    }
}

fn unpack(mut published: File, mut target: File) -> Result<Unpacked> {
    let head = head_of(&mut published)?;
    let Some((compression, ending, _)) = COMPRESSIONS.iter().find(|(.., sign)| head.starts_with(sign)) else {
        return Ok(Unpacked { format: format_of(&head)?, file: published });
    };
    let mut source = BufReader::new(published);
    let mut sparse = SparseFile { room: room_beside(&target)?, file: &mut target, used: 0 };
    let copied = match compression {
        Compression::Xz => sparse.append(lzma_rust2::XzReader::new_mem_limit(source, true, XZ_MEMORY_KIB)),
        Compression::Gzip => sparse.append(flate2::bufread::MultiGzDecoder::new(source)),
        Compression::Bzip2 => sparse.append(bzip2::bufread::MultiBzDecoder::new(source)),
        Compression::Zstd => append_frames(&mut sparse, &mut source),
    };
    match copied {
        Err(_) if sparse.used > sparse.room => Err(too_large(sparse.room)),
        Err(error) => Err(Failed(format!("the image cannot be unpacked as {ending}: {error}"))),
        Ok(()) => Ok(Unpacked { format: format_of(&head_of(&mut target)?)?, file: target }),
    }
}

/// A zstd file may have several frames, and the decoder reads one.
fn append_frames(target: &mut SparseFile<'_>, source: &mut impl BufRead) -> io::Result<()> {
    while !source.fill_buf()?.is_empty() {
        target.append(ruzstd::decoding::StreamingDecoder::new(&mut *source).map_err(io::Error::other)?)?;
    }
    Ok(())
}

/// A raw image is mostly zeros, which need take no room.
struct SparseFile<'a> {
    file: &'a mut File,
    used: u64,
    room: u64,
}

impl SparseFile<'_> {
    fn append(&mut self, mut source: impl Read) -> io::Result<()> {
        let (mut block, zeros) = (Vec::with_capacity(BLOCK), vec![0; BLOCK]);
        while source.by_ref().take(BLOCK as u64).read_to_end(&mut block)? > 0 {
            if zeros.starts_with(&block) {
                self.file.seek(SeekFrom::Current(block.len() as i64))?;
            } else {
                self.used += block.len() as u64;
                self.file.write_all(&block)?;
            }
            if self.used > self.room || self.file.stream_position()? > limits::UNPACKED_IMAGE as u64 {
                let limit = limits::bytes(limits::UNPACKED_IMAGE);
                return Err(io::Error::other(format!("it is over the limit of {limit}")));
            }
            block.clear();
        }
        let length = self.file.stream_position()?;
        self.file.set_len(length)
    }
}

fn head_of(file: &mut File) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    file.rewind()?;
    Read::by_ref(file).take(512).read_to_end(&mut head)?;
    file.rewind()?;
    Ok(head)
}

/// An image that names another file would let its guest read that file on the host.
fn format_of(head: &[u8]) -> Result<DiskFormat> {
    const FOREIGN: [&[u8]; 5] = [b"KDMV", b"# Disk Descriptor", b"vhdxfile", b"conectix", b"QED\0"];
    const EXTERNAL_DATA_FILE: u8 = 1 << 2;
    let is_set = |range: std::ops::Range<usize>, bits: u8| {
        head.get(range).is_some_and(|bytes| bytes.iter().any(|byte| byte & bits != 0))
    };
    let is_archive = head.starts_with(b"PK\x03\x04") || head.get(257..262) == Some(b"ustar");
    let refusal = match head {
        [b'Q', b'F', b'I', 0xfb, _, _, _, version, ..]
            if is_set(8..16, 0xff) || (*version > 2 && is_set(79..80, EXTERNAL_DATA_FILE)) =>
        {
            "the image depends on another file; make it whole with `qemu-img convert -O qcow2`"
        }
        [b'Q', b'F', b'I', 0xfb, ..] => return Ok(DiskFormat::Qcow2),
        _ if is_archive => "the image is a zip or tar archive; take the disk out of it, and give that as `file:`",
        _ if COMPRESSIONS.iter().any(|(.., sign)| head.starts_with(sign)) => {
            "the image is compressed twice; unpack it, and give it as `file:`"
        }
        _ if FOREIGN.iter().any(|sign| head.starts_with(sign)) => {
            "the image is neither qcow2 nor raw; convert it with `qemu-img convert -O qcow2`"
        }
        _ => return Ok(DiskFormat::Raw),
    };
    Err(Failed(refusal.into()))
}

#[cfg(test)]
mod tests {
    use ruzstd::encoding::{CompressionLevel, compress_to_vec};

    use super::*;

    fn unpacked(published: &[u8]) -> Result<(DiskFormat, Vec<u8>)> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(published).unwrap();
        let Unpacked { mut file, format } = unpack(file, tempfile::tempfile().unwrap())?;
        let mut content = Vec::new();
        file.read_to_end(&mut content).unwrap();
        Ok((format, content))
    }

    fn read(mut encoder: impl Read) -> Vec<u8> {
        let mut packed = Vec::new();
        encoder.read_to_end(&mut packed).unwrap();
        packed
    }

    fn gzip(content: &[u8]) -> Vec<u8> {
        read(flate2::read::GzEncoder::new(content, flate2::Compression::fast()))
    }

    #[test]
    fn an_image_in_several_compressed_parts_comes_out_whole_with_its_zeros() {
        let (first, second) =
            ([b"boot".to_vec(), vec![0; 2 * BLOCK]].concat(), [b"x".to_vec(), vec![0; 2 * BLOCK]].concat());
        let bzip2 = |part: &[u8]| read(bzip2::read::BzEncoder::new(part, bzip2::Compression::fast()));
        let zstd = |part: &[u8]| compress_to_vec(part, CompressionLevel::Fastest);
        for pack in [gzip, bzip2, zstd] {
            let published = [pack(&first), pack(&second)].concat();
            assert!(unpacked(&published).unwrap() == (DiskFormat::Raw, [&first[..], &second].concat()));
            let cut_short = unpacked(&published[..published.len() - 9]).unwrap_err();
            assert!(cut_short.to_string().contains("cannot be unpacked"), "{cut_short}");
        }
    }

    #[test]
    fn the_format_is_that_of_the_first_bytes_after_unpacking() {
        let qcow2 = [b"QFI\xfb\0\0\0\x03".to_vec(), vec![0; 100]].concat();
        assert_eq!(unpacked(&gzip(&qcow2)).unwrap().0, DiskFormat::Qcow2);
        let with_backing_file = [b"QFI\xfb\0\0\0\x03".to_vec(), vec![1; 100]].concat();
        let tar = [vec![b'a'; 257], b"ustar".to_vec()].concat();
        for (content, cause) in [(with_backing_file, "another file"), (tar, "archive"), (gzip(b"a"), "twice")] {
            assert!(unpacked(&gzip(&content)).unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
