//! A minimal ISO 9660 image: one directory, with a few small files. Linux shows their names in lower case.

const SECTOR: usize = 2048;
/// After the system area come the volume descriptor, its terminator, both path tables and the directory.
const DESCRIPTOR: usize = 16;
const PATH_TABLES: [usize; 2] = [18, 19];
const DIRECTORY: usize = 20;
/// Linux reads ahead, and reports an error at the end of a very short disc.
const PADDING: usize = 32;

/// A number in both byte orders, `width` bytes each.
fn both(number: usize, width: usize) -> Vec<u8> {
    let little = &number.to_le_bytes()[..width];
    little.iter().chain(little.iter().rev()).copied().collect()
}

fn record(name: &[u8], sector: usize, size: usize, is_directory: bool) -> Vec<u8> {
    const YEAR_2000: [u8; 7] = [100, 1, 1, 0, 0, 0, 0];
    let flags = [if is_directory { 2 } else { 0 }, 0, 0];
    let mut record =
        [&[0, 0][..], &both(sector, 4), &both(size, 4), &YEAR_2000, &flags, &both(1, 2), &[name.len() as u8], name]
            .concat();
    record.resize(record.len().next_multiple_of(2), 0);
    record[0] = record.len() as u8;
    record
}

/// `files` must be sorted by name, and few enough for one sector.
pub(super) fn image(label: &str, files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut image = vec![0; (DIRECTORY + 1) * SECTOR];
    let mut directory = [0, 1].map(|own_or_parent| record(&[own_or_parent], DIRECTORY, SECTOR, true)).concat();
    for (name, content) in files {
        directory.extend(record(format!("{name}.;1").as_bytes(), image.len() / SECTOR, content.len(), false));
        image.extend(*content);
        image.resize(image.len().next_multiple_of(SECTOR), 0);
    }
    let sectors = image.len() / SECTOR + PADDING;
    image.resize(sectors * SECTOR, 0);

    let mut put = |sector: usize, offset: usize, bytes: &[u8]| {
        image[sector * SECTOR + offset..][..bytes.len()].copy_from_slice(bytes)
    };
    put(DIRECTORY, 0, &directory);
    let root = (DIRECTORY as u32).to_le_bytes();
    put(PATH_TABLES[0], 0, &[1, 0, root[0], 0, 0, 0, 1, 0]);
    put(PATH_TABLES[1], 0, &[1, 0, 0, 0, 0, root[0], 0, 1]);
    put(DESCRIPTOR, 0, format!("\x01CD001\x01\0{:32}{label:32}", "").as_bytes());
    put(DESCRIPTOR, 80, &both(sectors, 4));
    put(DESCRIPTOR, 120, &[both(1, 2), both(1, 2), both(SECTOR, 2), both(10, 4)].concat());
    put(DESCRIPTOR, 140, &(PATH_TABLES[0] as u32).to_le_bytes());
    put(DESCRIPTOR, 148, &(PATH_TABLES[1] as u32).to_be_bytes());
    put(DESCRIPTOR, 156, &record(&[0], DIRECTORY, SECTOR, true));
    put(DESCRIPTOR, 190, &[b' '; 623]);
    put(DESCRIPTOR, 813, &[&b"0000000000000000\0".repeat(4)[..], &[1]].concat());
    put(DESCRIPTOR + 1, 0, b"\xffCD001\x01");
    image
}
