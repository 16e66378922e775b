//! The body of an upload, whose parts must come in one order.

const FIELDS: [&str; 3] = ["content", "checksum-algorithm", "checksum"];

pub(crate) struct Upload {
    /// With the file's name as `filename`.
    pub fields: Vec<(String, String)>,
    pub file: Vec<u8>,
}

pub(crate) fn parse(content_type: &str, body: &[u8]) -> Result<Upload, String> {
    let boundary = attribute(content_type, "boundary").ok_or("upload without a boundary")?;
    let delimiter = format!("\r\n--{boundary}");
    let (_, mut rest) = split(body, &delimiter[2..]).ok_or("upload without a part")?;
    let (mut fields, mut expected) = (Vec::new(), FIELDS.iter());
    loop {
        let (head, after) = split(rest, "\r\n\r\n").ok_or("upload without a file")?;
        let (data, after) = split(after, &delimiter).ok_or("upload ends within a part")?;
        let head = String::from_utf8_lossy(head);
        let name = attribute(&head, "name").unwrap_or_default();
        if name == "filename" {
            if !after.starts_with(b"--") {
                return Err("the file must be the last part of an upload".into());
            }
            fields.push((name.into(), attribute(&head, "filename").ok_or("upload without a file name")?.into()));
            return Ok(Upload { fields, file: data.into() });
        }
        if !expected.any(|field| *field == name) {
            return Err(format!("wrong field '{name}' for file upload, expected 'filename'"));
        }
        fields.push((name.into(), String::from_utf8_lossy(data).into()));
        rest = after;
    }
}

fn attribute<'a>(headers: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = headers.split([';', '\n']).filter_map(|pair| pair.trim().split_once('='));
    pairs.find(|(key, _)| *key == name).map(|(_, value)| value.trim_matches('"'))
}

fn split<'a>(bytes: &'a [u8], separator: &str) -> Option<(&'a [u8], &'a [u8])> {
    let start = bytes.windows(separator.len()).position(|window| window == separator.as_bytes())?;
    Some((&bytes[..start], &bytes[start + separator.len()..]))
}
