//! Emulates nscd for a sandbox without mounts, whose `/etc/passwd` cannot be replaced.
//!
//! The C library queries nscd's socket before any NSS module. The broker connects such a query to
//! itself, and responds from the host's files and the caller's own records. The directory service
//! stays unreachable.

use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use ravelin_policy::plan::EnforcementPlan;
use ravelin_proto::request::AccountRecords;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// The path that glibc and musl connect to.
pub const SOCKET_PATH: &[u8] = b"/var/run/nscd/socket";

const PROTOCOL_VERSION: u32 = 2;
const GETPWBYNAME: u32 = 0;
const GETPWBYUID: u32 = 1;
const GETGRBYNAME: u32 = 2;
const GETGRBYGID: u32 = 3;
const MAX_KEY_BYTES: usize = 1024;
/// For the client to send its request, and to read the response.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

/// Connects `socket` to a new thread, which serves one request.
pub fn connect_client(
    plan: &'static EnforcementPlan,
    account: &'static AccountRecords,
    socket: BorrowedFd,
) -> Result<()> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let listener = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    // The kernel chooses an abstract address.
    net::bind(&listener, &SocketAddrUnix::new_unnamed())?;
    net::listen(&listener, 16)?;
    net::connect(socket, &net::getsockname(&listener)?)?;
    let (stream, _) = UnixListener::from(listener).accept().or(Err(Errno::CONNREFUSED))?;
    let thread = std::thread::Builder::new().spawn(move || serve_request(plan, account, stream));
    thread.map(drop).or(Err(Errno::CONNREFUSED))
}

/// Closes `stream` without a response for any other type of request, such as a host lookup. The
/// client then uses its NSS modules.
fn serve_request(
    plan: &EnforcementPlan,
    account: &AccountRecords,
    mut stream: UnixStream,
) -> io::Result<()> {
    stream.set_read_timeout(Some(CLIENT_TIMEOUT))?;
    stream.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    let mut header = [[0; 4]; 3];
    stream.read_exact(header.as_flattened_mut())?;
    let [version, request_type, key_length] = header.map(u32::from_ne_bytes);
    if version != PROTOCOL_VERSION || key_length as usize > MAX_KEY_BYTES {
        return Ok(());
    }
    let mut key = vec![0; key_length as usize];
    stream.read_exact(&mut key)?;
    let key = String::from_utf8_lossy(key.strip_suffix(&[0]).unwrap_or(&key));
    let response = match request_type {
        GETPWBYNAME | GETPWBYUID => {
            let records = read_database(plan, "/etc/passwd") + "\n" + &account.passwd;
            let record = find_record(&records, &key, request_type == GETPWBYUID);
            record.and_then(encode_user).unwrap_or_else(|| encode_response(false, &[0; 7], &[]))
        }
        GETGRBYNAME | GETGRBYGID => {
            let records = read_database(plan, "/etc/group") + "\n" + &account.group;
            let record = find_record(&records, &key, request_type == GETGRBYGID);
            record.and_then(encode_group).unwrap_or_else(|| encode_response(false, &[0; 4], &[]))
        }
        _ => return Ok(()),
    };
    stream.write_all(&response)
}

/// Returns the contents of the host's file `path`, or an empty string if a deny matches it.
fn read_database(plan: &EnforcementPlan, path: &str) -> String {
    let resolved = std::fs::canonicalize(path).unwrap_or_default();
    let is_denied = [path.as_ref(), resolved.as_path()].into_iter().any(|path| {
        plan.path_rules().evaluate_path(path).restriction.is_some_and(|rule| rule.denies_read())
    });
    let contents = if is_denied { Vec::new() } else { std::fs::read(resolved).unwrap_or_default() };
    String::from_utf8_lossy(&contents).into_owned()
}

/// Returns the fields of the first line of `records` whose name, or with `is_id` whose id, is `key`.
fn find_record<'a>(records: &'a str, key: &str, is_id: bool) -> Option<Vec<&'a str>> {
    let key_index = if is_id { 2 } else { 0 };
    let line = records.lines().find(|line| line.split(':').nth(key_index) == Some(key))?;
    Some(line.split(':').collect())
}

/// Returns the length of `string` with its terminating NUL.
fn get_encoded_length(string: &str) -> u32 {
    string.len() as u32 + 1
}

/// Encodes glibc's `pw_response_header` and its strings.
fn encode_user(fields: Vec<&str>) -> Option<Vec<u8>> {
    let [name, password, uid, gid, gecos, home, shell] = fields[..] else { return None };
    let strings = [name, password, gecos, home, shell];
    let lengths = strings.map(get_encoded_length);
    let integers = [&lengths[..2], &[uid.parse().ok()?, gid.parse().ok()?], &lengths[2..]].concat();
    Some(encode_response(true, &integers, &strings))
}

/// Encodes glibc's `gr_response_header`, the length of each member's name, and the strings.
fn encode_group(fields: Vec<&str>) -> Option<Vec<u8>> {
    let [name, password, gid, members] = fields[..] else { return None };
    let members = members.split(',').filter(|member| !member.is_empty());
    let strings = Vec::from_iter([name, password].into_iter().chain(members));
    let lengths = Vec::from_iter(strings.iter().copied().map(get_encoded_length));
    let member_count = strings.len() as u32 - 2;
    let integers = [&lengths[..2], &[gid.parse().ok()?, member_count], &lengths[2..]].concat();
    Some(encode_response(true, &integers, &strings))
}

fn encode_response(is_found: bool, integers: &[u32], strings: &[&str]) -> Vec<u8> {
    let integers = [PROTOCOL_VERSION, is_found.into()].into_iter().chain(integers.iter().copied());
    let strings = strings.iter().flat_map(|string| string.bytes().chain([0]));
    integers.flat_map(u32::to_ne_bytes).chain(strings).collect()
}
