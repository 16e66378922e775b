//! Just enough HTTP to ask a server, and to serve a folder.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The status is 0 if nothing listens.
#[derive(Debug, Default)]
pub struct Answer {
    pub status: u16,
    pub head: String,
    pub body: String,
}

pub fn get(address: SocketAddr, path: &str, authorization: &str) -> Answer {
    request(address, &format!("GET {path}"), authorization)
}

pub fn request(address: SocketAddr, method_and_path: &str, authorization: &str) -> Answer {
    send(address, method_and_path, authorization, "")
}

pub fn send(address: SocketAddr, method_and_path: &str, authorization: &str, body: &str) -> Answer {
    let Ok(mut stream) = TcpStream::connect(address) else { return Answer::default() };
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let authorization =
        if authorization.is_empty() { String::new() } else { format!("Authorization: {authorization}\r\n") };
    let head = format!("{method_and_path} HTTP/1.0\r\n{authorization}Content-Length: {}\r\n\r\n", body.len());
    stream.write_all((head + body).as_bytes()).unwrap();
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    let (head, body) = text.split_once("\r\n\r\n").unwrap();
    Answer { status: head.split(' ').nth(1).unwrap().parse().unwrap(), head: head.to_lowercase(), body: body.into() }
}

/// Serves until the tests end.
pub fn serve(ip: IpAddr, folder: PathBuf) -> SocketAddr {
    let listener = TcpListener::bind((ip, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(send_file(&stream, &folder))));
    address
}

fn send_file(mut stream: &TcpStream, folder: &Path) -> std::io::Result<()> {
    let head: Vec<String> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let path = head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default();
    let name = path.rsplit('/').next().unwrap_or_default().replace("%2b", "+").replace("%25", "%").replace("%7e", "~");
    let (status, body) =
        std::fs::read(folder.join(name)).map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
    write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len())?;
    stream.write_all(&body)
}
