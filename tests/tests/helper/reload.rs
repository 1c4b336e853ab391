//! A new policy terminates exactly the sandboxes that it would not authorize.

use ravelin_tests::machine::Machine;
use ravelin_tests::process::{CommandOutput, RunningCommand};
use ravelin_tests::workspace::{Backend, SECRET, Workspace};
use ravelin_tests::{CALLER, build_policy};

fn start_waiting_command(workspace: &Workspace, flags: &str) -> RunningCommand {
    let mut running = workspace.start(flags, "echo ready; read _; cat key");
    running.expect_line("ready");
    running
}

/// Asserts that `running` is terminated while it waits for input, and that its caller gets the
/// reason.
#[track_caller]
fn assert_terminated(running: RunningCommand) {
    let output = running.wait();
    output
        .assert_output_lacks(SECRET)
        .assert_stderr_contains("policy")
        .assert_that(output.code != 0, "a failure");
}

#[test]
fn narrower_policy_terminates_only_what_it_would_not_authorize() {
    let machine = Machine::start(&build_policy(1, "write = ['/srv']\nnet = ['host']"));
    let [kept, dropped] = [(); 2].map(|()| Workspace::new(Backend::Helper).with_machine(&machine));
    for (workspace, name) in [(&kept, "kept"), (&dropped, "dropped")] {
        workspace.write("key", SECRET);
        CommandOutput::capture(&mut workspace.ravelin_command(&format!("start {name}")))
            .assert_success();
    }
    let mut survivor = start_waiting_command(&kept, "");
    let by_path = start_waiting_command(&dropped, "");
    let by_network = start_waiting_command(&kept, "--net host");
    machine.install(&build_policy(2, &kept.expand("write = ['$TOP']")));
    machine.reload();
    assert_terminated(by_path);
    assert_terminated(by_network);
    dropped.wait_until_no_processes();
    CommandOutput::capture(&mut kept.ravelin_command("exec dropped -- true")).assert_exit_code(125);
    dropped.run("", "true").assert_rejected("--write");

    survivor.send_line("go");
    survivor.finish().assert_stdout_eq(SECRET);
    CommandOutput::capture(&mut kept.ravelin_command("exec kept -- cat key"))
        .assert_stdout_eq(SECRET);
}

#[test]
fn new_deny_or_a_removed_caller_terminates_a_running_sandbox() {
    let machine = Machine::start(&build_policy(1, "write = ['/srv']"));
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    workspace.write("key", SECRET);
    for next in [
        build_policy(2, "write = ['/srv']\ndeny = ['key']"),
        build_policy(3, "write = ['/srv']\ndeny = ['key']").replace(&CALLER.to_string(), "4242"),
    ] {
        let running = start_waiting_command(&workspace, "");
        machine.install(&next);
        machine.reload();
        assert_terminated(running);
        let output = workspace.run("", "cat key");
        output.assert_that(output.code != 0, "a failure");
    }
}

#[test]
fn request_started_before_a_reload_is_checked_against_the_new_policy() {
    use std::os::fd::AsFd;

    use ravelin_proto::frame::encode;
    use ravelin_proto::message::ClientMessage;
    use ravelin_proto::request::Access;

    use crate::client::{Client, build_command, build_request};

    let machine = Machine::start(&build_policy(1, "write = ['/srv']"));
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    let spawn_message = encode(&ClientMessage::Spawn);
    let rules = encode(&build_request(&workspace, &[("$TOP/work", Access::Write)]));
    let early = Client::new(&workspace);
    let late = Client::new(&workspace);
    early.send(&spawn_message, &[]);
    late.send(&[spawn_message, rules.clone()].concat(), &[]);
    workspace.run("", "true").assert_success();
    machine.install(&build_policy(2, ""));
    machine.reload();
    assert_eq!(machine.query_trust().unwrap().policy.serial, 2);
    early.send(&rules, &[]);
    let null = std::fs::File::open("/dev/null").unwrap();
    for client in [early, late] {
        client.send(&encode(&build_command(&workspace, "touch ran")), &[null.as_fd(); 3]);
        client.assert_rejected_and_closed();
    }
    assert!(!workspace.exists("ran"));
}

#[test]
fn same_policy_terminates_nothing_and_an_invalid_one_rejects_every_spawn() {
    let machine = Machine::start(&build_policy(1, "write = ['/srv']"));
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    workspace.write("key", SECRET);
    CommandOutput::capture(&mut workspace.ravelin_command("start session")).assert_success();
    let mut running = start_waiting_command(&workspace, "");
    machine.reload();
    machine.query_trust().unwrap();
    running.send_line("go");
    running.finish().assert_stdout_eq(SECRET);

    std::fs::write(machine.policy_path(), "broken").unwrap();
    machine.reload();
    let reason = machine.query_trust().unwrap_err();
    workspace.run("", "true").assert_rejected(&reason);
    CommandOutput::capture(&mut workspace.ravelin_command("exec session -- true"))
        .assert_exit_code(125);
    CommandOutput::capture(&mut workspace.ravelin_command("run -- true")).assert_rejected(&reason);
}

#[test]
fn reload_request_returns_the_new_decision_to_root_and_is_rejected_for_others() {
    use ravelin_proto::frame::encode;
    use ravelin_proto::message::{ClientMessage, Reply};

    use crate::client::Client;

    let machine = Machine::start(&build_policy(1, ""));
    machine.install(&build_policy(2, ""));
    let caller = Client::connect_as(CALLER, &machine.socket());
    caller.send(&encode(&ClientMessage::Reload), &[]);
    caller.assert_rejected_and_closed();
    assert_eq!(machine.query_trust().unwrap().policy.serial, 1);

    let root = Client::connect(&machine.socket()).unwrap();
    root.send(&encode(&ClientMessage::Reload), &[]);
    let Some(Reply::Status(status)) = root.receive_reply() else {
        panic!("expected a Status reply")
    };
    assert_eq!(status.trust.unwrap().policy.serial, 2);
}

#[test]
fn new_deny_terminates_only_the_sandboxes_that_it_could_affect() {
    let machine = Machine::start(&build_policy(1, "write = ['/srv']"));
    let [unaffected, by_path, by_symlink] =
        [(); 3].map(|()| Workspace::new(Backend::Helper).with_machine(&machine));
    let [mut survivor, first, second] = [&unaffected, &by_path, &by_symlink].map(|workspace| {
        workspace.write("key", SECRET);
        start_waiting_command(workspace, "")
    });
    let symlink = unaffected.path("$TOP/outside/symlink");
    std::os::unix::fs::symlink(by_symlink.path("."), &symlink).unwrap();
    let denies =
        [by_path.path("key"), symlink.join("key"), "/srv/*/home/.ssh".into(), "/var/keys".into()];
    machine.install(&build_policy(2, &format!("write = ['/srv']\ndeny = {denies:?}")));
    machine.reload();
    assert_terminated(first);
    assert_terminated(second);
    survivor.send_line("go");
    survivor.finish().assert_stdout_eq(SECRET);
}

#[test]
fn transient_tpm_error_at_a_reload_is_retried_and_terminates_no_sandbox() {
    let machine = Machine::start(&build_policy(1, "write = ['/srv']"));
    let [kept, revoked] = [(); 2].map(|()| Workspace::new(Backend::Helper).with_machine(&machine));
    kept.write("key", SECRET);
    let mut survivor = start_waiting_command(&kept, "");
    let revoked_command = start_waiting_command(&revoked, "");
    let [connected, disconnected] =
        ["tpm/net", "tpm/net.away"].map(|name| machine.directory().join(name));
    std::fs::rename(&connected, &disconnected).unwrap();
    machine.install(&build_policy(2, &kept.expand("write = ['$TOP']")));
    machine.reload();
    kept.run("", "true").assert_rejected("TPM");
    std::fs::rename(&disconnected, &connected).unwrap();
    // The retry that applies the new policy happens without any request.
    assert_terminated(revoked_command);
    survivor.send_line("go");
    survivor.finish().assert_stdout_eq(SECRET);
}
