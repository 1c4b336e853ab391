//! A proxy between a helper and its swtpm, which emulates a faulty, malicious or AWS TPM.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;

use ravelin_tests::machine::Machine;
use rustix::net::{Shutdown, shutdown};
use rustix::thread::move_into_link_name_space;

use crate::connect_tpm;

pub const NV_DEFINE: u32 = 0x12a;
pub const CREATE_PRIMARY: u32 = 0x131;
pub const NV_WRITE: u32 = 0x137;
pub const NV_READ: u32 = 0x14e;
pub const GET_CAPABILITY: u32 = 0x17a;
pub const QUOTE: u32 = 0x158;
pub const UNSEAL: u32 = 0x15e;

/// Intercepts the machine's TPM commands until it is dropped.
pub struct TpmProxy<'a> {
    machine: &'a Machine,
    /// The process that keeps the proxy's network namespace alive.
    namespace_process: Child,
    listeners: [TcpListener; 2],
}

impl<'a> TpmProxy<'a> {
    /// `handler` receives each command, and may [`forward`] it. If it returns `None`, the
    /// connection is closed.
    pub fn new(
        machine: &'a Machine,
        mut handler: impl FnMut(Vec<u8>) -> Option<Vec<u8>> + Send + 'static,
    ) -> Self {
        let mut namespace_process = Command::new("unshare");
        namespace_process.args(["--net", "sh", "-ec", "ip link set lo up; echo; exec cat"]);
        let mut namespace_process =
            namespace_process.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        namespace_process.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let namespace = PathBuf::from(format!("/proc/{}/ns/net", namespace_process.id()));
        connect_tpm(machine, &namespace);
        let listen = move || {
            enter_namespace(&namespace);
            [2321, 2322].map(|port| TcpListener::bind(("127.0.0.1", port)).unwrap())
        };
        let listeners = thread::spawn(listen).join().unwrap();
        let [commands, control] =
            listeners.each_ref().map(|listener| listener.try_clone().unwrap());
        let tpm_namespace = machine.tpm_namespace();
        thread::spawn(move || {
            enter_namespace(&tpm_namespace);
            for mut client in commands.incoming().map_while(Result::ok) {
                if let Some(reply) = read_message(&mut client).and_then(&mut handler) {
                    let _ = client.write_all(&reply);
                }
            }
        });
        // libtss2 only sets the locality there, which stays 0.
        thread::spawn(move || {
            for mut client in control.incoming().map_while(Result::ok) {
                let _ = client.read_exact(&mut [0; 5]).and_then(|()| client.write_all(&[0; 4]));
            }
        });
        Self { machine, namespace_process, listeners }
    }
}

impl Drop for TpmProxy<'_> {
    fn drop(&mut self) {
        connect_tpm(self.machine, &self.machine.tpm_namespace());
        self.listeners.iter().for_each(|listener| _ = shutdown(listener, Shutdown::Both));
        let _ = self.namespace_process.wait();
    }
}

fn enter_namespace(namespace: &Path) {
    move_into_link_name_space(File::open(namespace).unwrap().as_fd(), None).unwrap();
}

fn read_message(stream: &mut TcpStream) -> Option<Vec<u8>> {
    let mut bytes = vec![0; 10];
    stream.read_exact(&mut bytes).ok()?;
    bytes.resize(read_u32(&bytes, 2) as usize, 0);
    stream.read_exact(&mut bytes[10..]).ok().map(|()| bytes)
}

/// Sends `command` to the real TPM, and returns its response. Only the proxy's thread is in that
/// TPM's network namespace.
pub fn forward(command: &[u8]) -> Option<Vec<u8>> {
    let mut tpm = TcpStream::connect("127.0.0.1:2321").ok()?;
    tpm.write_all(command).ok()?;
    read_message(&mut tpm)
}

pub fn read_u32(message: &[u8], offset: usize) -> u32 {
    u32::from_be_bytes(message[offset..offset + 4].try_into().unwrap())
}

/// Returns the command code or response code of `message`.
pub fn get_message_code(message: &[u8]) -> u32 {
    read_u32(message, 6)
}

/// Builds a command or a response, including its header.
pub fn build_message(tag: u16, code: u32, fields: &[&[u8]]) -> Vec<u8> {
    let body = fields.concat();
    let size = 10 + body.len() as u32;
    [&tag.to_be_bytes()[..], &size.to_be_bytes(), &code.to_be_bytes(), &body].concat()
}
