//! A sandbox replies to its caller directly, so the caller can learn of a change before the helper
//! does.

use std::time::Duration;

use ravelin_proto::frame::encode;
use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_tests::machine::Machine;
use ravelin_tests::process::Process;
use ravelin_tests::wait_until;
use ravelin_tests::workspace::{Backend, Workspace};
use rustix::process::Signal;

use crate::client::{Client, build_request};

#[test]
fn session_is_listed_as_soon_as_its_caller_receives_ready() {
    let machine = Machine::start("");
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    let helper = Process(machine.helper_pid());
    let creator = Client::new(&workspace);
    let idle = Duration::from_secs(60);
    creator.send(&encode(&ClientMessage::Start { name: "early".into(), idle, tied: false }), &[]);
    let observer = Client::new(&workspace);
    observer.send(&encode(&ClientMessage::Status), &[]);
    observer.receive_reply();
    helper.send_signal(Signal::STOP);
    wait_until("the helper stops", || helper.read_status_field("State").starts_with('T'));
    // This request is first in the helper's queue.
    observer.send(&encode(&ClientMessage::List), &[]);
    creator.send(&encode(&build_request(&workspace, &[])), &[]);
    assert!(matches!(creator.receive_reply(), Some(Reply::Ready(_))));
    drop(creator);
    helper.send_signal(Signal::CONT);
    assert!(matches!(observer.receive_reply(), Some(Reply::Sessions(list)) if list.len() == 1));
}
