//! `ravelin run` from a shell on a terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;

use ravelin_tests::process::Process;
use ravelin_tests::workspace::{Backend, Workspace, create_workspace_per_backend};
use ravelin_tests::{get_program_path, wait_until};
use rustix::process::{Pid, Signal};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

/// An interactive dash, which does not restore terminal modes. In it, `$run` is `ravelin run --`.
struct Console {
    workspace: Workspace,
    shell: Child,
    terminal: File,
    screen: String,
    modes: String,
}

impl Console {
    fn open(workspace: Workspace) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let terminal = File::from(openpt(flags).unwrap());
        unlockpt(&terminal).unwrap();
        rustix::io::ioctl_fionbio(&terminal, true).unwrap();
        let open_peer = || ioctl_tiocgptpeer(&terminal, flags).unwrap();
        let run = format!(
            "{} run --via {} --",
            get_program_path("ravelin").display(),
            workspace.backend.name()
        );
        let mut shell = workspace.command("setsid");
        shell.args(["--ctty", "dash", "-i"]).env("PS1", "outer> ").env("run", run);
        let shell =
            shell.stdin(open_peer()).stdout(open_peer()).stderr(open_peer()).spawn().unwrap();
        let modes = format!("{:?}", tcgetattr(&terminal).unwrap());
        let mut console = Self { workspace, shell, terminal, screen: String::new(), modes };
        console.resize(24, 80);
        console.wait_for_output("outer> ");
        console
    }

    fn send_keys(&mut self, keys: &str) -> &mut Self {
        self.terminal.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Waits until the terminal prints `expected`, and discards the output up to there.
    #[track_caller]
    fn wait_for_output(&mut self, expected: &str) -> &mut Self {
        wait_until(&format!("{expected:?} is shown on {:?}", self.workspace.backend), || {
            let mut bytes = Vec::new();
            let _ = self.terminal.read_to_end(&mut bytes);
            self.screen += &String::from_utf8_lossy(&bytes);
            self.screen.contains(expected)
        });
        self.screen = self.screen.split_once(expected).unwrap().1.into();
        self
    }

    /// Waits for the outer shell's prompt. Asserts the last exit status, and that the terminal
    /// modes are restored.
    #[track_caller]
    fn expect_exit_status(&mut self, status: i32) -> &mut Self {
        self.wait_for_output("outer> ");
        assert_eq!(format!("{:?}", tcgetattr(&self.terminal).unwrap()), self.modes);
        self.send_keys("echo status=$?.\n")
            .wait_for_output(&format!("status={status}."))
            .wait_for_output("outer> ")
    }

    fn resize(&self, rows: u16, columns: u16) {
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        tcsetwinsize(&self.terminal, size).unwrap();
    }

    fn is_raw(&self) -> bool {
        !tcgetattr(&self.terminal).unwrap().local_modes.contains(LocalModes::ICANON)
    }

    /// Waits until a process with these arguments is in this state.
    #[track_caller]
    fn wait_for_process_state(&mut self, arguments: &str, state: char) -> &mut Self {
        let is_match = |process: &Process| {
            // A stopped process that is traced has the state `t`.
            process.read_command_line() == arguments
                && process.read_status_field("State").to_uppercase().starts_with(state)
        };
        wait_until(&format!("{arguments} is in state {state}"), || {
            self.workspace.list_processes().iter().any(is_match)
        });
        self
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- screen on {:?}\n{}", self.workspace.backend, self.screen);
        }
        self.workspace
            .list_processes()
            .iter()
            .for_each(|process| process.send_signal(Signal::KILL));
        let _ = self.shell.wait();
    }
}

fn open_consoles() -> impl Iterator<Item = Console> {
    create_workspace_per_backend().map(Console::open)
}

#[test]
fn command_has_a_private_terminal_and_cannot_change_the_callers() {
    for mut console in open_consoles() {
        console.workspace.write("look", "stat -Lc %d:%i /dev/stdin /dev/stdout /dev/stderr >$1");
        console.send_keys("sh look outer; $run sh -c 'sh look inner; echo a$((1+1)) >/dev/tty; stty raw -echo; exit 3'\n");
        console.wait_for_output("a2\r\n").expect_exit_status(3);
        let outer = console.workspace.read("outer");
        let outer = outer.lines().next().unwrap();
        assert!(console.workspace.read("inner").lines().all(|inner| inner != outer));
    }
}

#[test]
fn nothing_can_be_typed_into_the_callers_terminal() {
    for mut console in open_consoles() {
        let program = "import contextlib, fcntl, termios
for stream in range(3):
    for key in b'touch typed\\n':
        with contextlib.suppress(OSError): fcntl.ioctl(stream, termios.TIOCSTI, bytes([key]))";
        console.workspace.write("type.py", program);
        console.send_keys("$run python3 type.py\n").expect_exit_status(0);
        console.send_keys("$run python3 type.py </dev/null\n").expect_exit_status(0);
        assert!(!console.workspace.exists("typed"));
    }
}

#[test]
fn interrupt_reaches_the_command_or_its_handler() {
    for mut console in open_consoles() {
        console
            .send_keys("$run sleep 300\n")
            .wait_for_process_state("sleep 300", 'S')
            .send_keys("\x03")
            .expect_exit_status(130);
        console.send_keys("$run sh -c 'trap \"exit 9\" INT; sleep 300'\n");
        console.wait_for_process_state("sleep 300", 'S').send_keys("\x03").expect_exit_status(9);
    }
}

#[test]
fn suspend_stops_the_command_and_fg_or_bg_resumes_it() {
    for mut console in open_consoles() {
        console
            .send_keys("$run head -n 1\n")
            .wait_for_process_state("head -n 1", 'S')
            .send_keys("\x1a")
            .expect_exit_status(148);
        console
            .wait_for_process_state("head -n 1", 'T')
            .send_keys("bg\n")
            .wait_for_process_state("head -n 1", 'S')
            .expect_exit_status(0);
        console.send_keys("fg\n");
        wait_until("the terminal is in raw mode", || console.is_raw());
        console.send_keys("word\r").wait_for_output("word\r\nword\r\n").expect_exit_status(0);
    }
}

#[test]
fn shell_inside_has_job_control() {
    for mut console in open_consoles() {
        console.send_keys("$run env PS1=in'ner> ' dash -i\n").wait_for_output("inner> ");
        console
            .send_keys("sleep 300\r")
            .wait_for_process_state("sleep 300", 'S')
            .send_keys("\x1a")
            .wait_for_output("Stopped");
        console
            .send_keys("fg\r")
            .wait_for_process_state("sleep 300", 'S')
            .send_keys("\x03")
            .wait_for_output("^C")
            .wait_for_output("inner> ");
        console.send_keys("exit 5\r").expect_exit_status(5);
    }
}

#[test]
fn window_size_change_is_forwarded() {
    for mut console in open_consoles() {
        console.send_keys(
            "$run sh -c 'trap \"stty size; exit\" WINCH; stty size; sleep 300 & wait'\n",
        );
        console.wait_for_output("24 80").wait_for_process_state("sleep 300", 'S').resize(50, 132);
        console.wait_for_output("50 132").wait_for_output("outer> ");
    }
}

#[test]
fn redirected_output_is_unchanged_and_terminal_output_is_complete() {
    for mut console in open_consoles() {
        console.send_keys("$run sh -c 'printf \"a\\nb\"; seq 20000 >&2' >file\n");
        console.wait_for_output("19999\r").wait_for_output("20000\r").expect_exit_status(0);
        assert_eq!(console.workspace.read("file"), "a\nb");
    }
}

#[test]
fn input_typed_ahead_is_delivered_with_its_eof() {
    for mut console in open_consoles() {
        console.send_keys("$run cat >file\nahead\n\x04").expect_exit_status(0);
        assert_eq!(console.workspace.read("file"), "ahead\n");
    }
}

#[test]
fn pager_in_a_pipeline_keeps_terminal_input() {
    let mut console = Console::open(Workspace::new(Backend::Userns));
    let pager = "read _; modes=$(stty -g </dev/tty); stty raw </dev/tty; echo page$((1))
        head -c 1 /dev/tty >key; echo >gate; cat; stty $modes </dev/tty";
    console.workspace.write("pager", pager);
    console
        .send_keys("mkfifo gate; $run sh -c 'echo; cat gate' | sh pager\n")
        .wait_for_output("page1");
    console.send_keys("q").expect_exit_status(0);
    assert_eq!(console.workspace.read("key"), "q");
    console.send_keys("$run head -n 2 | tr a-z A-Z\n").wait_for_process_state("head -n 2", 'S');
    console
        .send_keys("one\n")
        .send_keys("two\n")
        .wait_for_output("ONE")
        .wait_for_output("TWO")
        .expect_exit_status(0);
}

#[test]
fn terminal_is_restored_when_ravelin_is_terminated() {
    for mut console in open_consoles() {
        console.send_keys("$run sleep 300\n").wait_for_process_state("sleep 300", 'S');
        Process(Pid::from_child(&console.shell)).list_descendants()[0].send_signal(Signal::TERM);
        console.expect_exit_status(143);
    }
}

#[test]
fn overlapping_runs_restore_the_terminal() {
    let mut console = Console::open(Workspace::new(Backend::Userns));
    let script = "mkfifo one two; exec 3<&0; $run cat one <&3 & first=$!
        until stty | grep -q -- -icanon; do :; done; $run sh -c 'echo; cat two' <&3 &
        read _ <go; echo >one; wait $first; echo >two; wait";
    console.workspace.write("both", script);
    console.send_keys("mkfifo go; sh both\n").wait_for_process_state("cat two", 'S');
    console.workspace.run_unsandboxed("echo >go").assert_success();
    console.expect_exit_status(0);
}

#[test]
fn terminal_is_raw_again_after_a_stop_from_outside() {
    let mut console = Console::open(Workspace::new(Backend::Userns));
    console.send_keys("$run sleep 300\n").wait_for_process_state("sleep 300", 'S');
    wait_until("the terminal is in raw mode", || console.is_raw());
    Process(Pid::from_child(&console.shell)).list_descendants()[0].send_signal(Signal::STOP);
    console
        .wait_for_output("outer> ")
        .send_keys("stty sane; echo s$((1)); fg\n")
        .wait_for_output("s1");
    wait_until("the terminal is in raw mode again", || console.is_raw());
    console.send_keys("\x03").expect_exit_status(130);
}

#[test]
fn command_that_stops_itself_still_times_out() {
    for workspace in create_workspace_per_backend() {
        workspace.run("--timeout 300ms", "kill -STOP $$").assert_exit_code(124);
    }
}

#[test]
fn background_job_of_an_exec_survives_the_close_of_its_terminal() {
    let session = crate::background::Session::start(Workspace::new(Backend::Helper), "");
    let mut console = Console::open(Workspace::new(Backend::Helper));
    let job = "(until test -e gate; do sleep 0.05; done; seq 100000 && touch finished) &";
    let ravelin = get_program_path("ravelin");
    console.send_keys(&format!("{} exec {} -- sh -c '{job}'\n", ravelin.display(), session.name));
    console.expect_exit_status(0);
    session.workspace.write("gate", "");
    wait_until("the job has written its output", || session.workspace.exists("finished"));
}
