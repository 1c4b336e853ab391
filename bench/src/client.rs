//! The client and server of the network benchmarks. The client is this program, run with or without
//! a sandbox.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use crate::measure::{Times, measure_seconds};

/// A request is one of these bytes followed by a byte count. The server finishes with a one-byte
/// acknowledgment.
const DOWNLOAD: u8 = 1;
const UPLOAD: u8 = 2;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Reads exactly `bytes`.
pub fn read_exactly(mut reader: impl Read, bytes: u64) {
    let mut buffer = vec![0; bytes.min(256 << 10) as usize];
    let mut remaining = bytes;
    while remaining > 0 {
        let read_size = buffer.len().min(remaining as usize);
        let read = reader.read(&mut buffer[..read_size]).unwrap();
        assert!(read > 0, "EOF with {remaining} bytes remaining");
        remaining -= read as u64;
    }
}

/// Writes `bytes` of text.
pub fn write_text(mut writer: impl Write, bytes: u64) -> io::Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    let line = |_| (0..63).map(|_| random.alphanumeric() as u8).chain([b'\n']).collect::<Vec<_>>();
    let block: Vec<_> = (0..bytes.min(256 << 10).div_ceil(64)).flat_map(line).collect();
    let mut remaining = bytes;
    while remaining > 0 {
        let chunk = &block[..block.len().min(remaining as usize)];
        writer.write_all(chunk)?;
        remaining -= chunk.len() as u64;
    }
    writer.flush()
}

/// Serves clients sequentially.
pub fn serve(listener: &TcpListener) -> io::Result<()> {
    loop {
        let mut stream = listener.accept()?.0;
        let mut job = [0; 9];
        stream.set_nodelay(true)?;
        stream.read_exact(&mut job)?;
        match job {
            [DOWNLOAD, bytes @ ..] => write_text(&stream, u64::from_be_bytes(bytes))?,
            [_, bytes @ ..] => read_exactly(&stream, u64::from_be_bytes(bytes)),
        }
        stream.write_all(&[0])?;
    }
}

/// Makes `count` connections, with one exchange each, to a server in this process.
pub fn run_loopback(count: &str) -> ExitCode {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = listener.local_addr().unwrap().to_string();
    thread::spawn(move || serve(&listener).unwrap());
    run("connect", &server, count)
}

/// Downloads or uploads `amount` bytes, or connects that many times. It prints the seconds that
/// the transfer, or the median connection, took. Its sockets have the default options.
pub fn run(job: &str, server: &str, amount: &str) -> ExitCode {
    let server = server.to_socket_addrs().unwrap().find(|address| address.is_ipv4()).unwrap();
    let transfer = |direction: u8, bytes: u64| {
        measure_seconds(|| {
            let mut stream = match job {
                // `connect_timeout` makes the socket non-blocking for the call, and then polls.
                "connect-nonblocking" => TcpStream::connect_timeout(&server, CONNECT_TIMEOUT),
                _ => TcpStream::connect(server),
            }
            .unwrap();
            stream.write_all(&[&[direction], &bytes.to_be_bytes()[..]].concat()).unwrap();
            match direction {
                DOWNLOAD => read_exactly(&stream, bytes),
                _ => write_text(&stream, bytes).unwrap(),
            }
            read_exactly(&stream, 1);
        })
    };
    let amount = amount.parse().unwrap();
    let seconds = match job {
        "download" => transfer(DOWNLOAD, amount),
        "upload" => transfer(UPLOAD, amount),
        _ => (0..amount).map(|_| transfer(DOWNLOAD, 0)).collect::<Times>().median().value,
    };
    println!("{seconds}");
    ExitCode::SUCCESS
}
