//! What a caller can send to the helper.

#![no_main]

use std::io::Write;
use std::os::unix::net::UnixStream;

use ravelin_proto::message::ClientMessage;
use ravelin_proto::request::{Command, Request};
use ravelin_proto::{frame, limits};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = frame::decode::<Request>(bytes);
    let _ = frame::decode::<Command>(bytes);
    if let Ok(call) = frame::decode::<ClientMessage>(bytes) {
        assert_eq!(frame::decode::<ClientMessage>(&frame::encode(&call)[8..]).unwrap(), call);
    }
    let (mut near, far) = UnixStream::pair().unwrap();
    near.write_all(&bytes[..bytes.len().min(2 * limits::MAX_CALL_BYTES)]).unwrap();
    drop(near);
    while frame::receive::<ClientMessage>(&far, limits::MAX_CALL_BYTES).is_ok() {}
});
