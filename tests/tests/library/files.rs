//! A session's file API.

use std::ffi::OsStr;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::time::{Duration, UNIX_EPOCH};

use ravelin::{Error, FileError, FileErrorKind as Kind, FileType, Sandbox, Session, WriteOptions};
use ravelin_tests::workspace::{Backend, SECRET};

use crate::{expect_stdout, resolve_path, run_as_caller, with_script};

pub const SESSION_BACKENDS: &[Backend] = &[Backend::Helper, Backend::Userns];
const TRUNCATE: WriteOptions =
    WriteOptions { create_parents: false, append: false, create_new: false, mode: None };
const WITH_PARENTS: WriteOptions = WriteOptions { create_parents: true, ..TRUNCATE };

pub fn start_session(sandbox: &Sandbox) -> Session {
    sandbox.start(&format!("files-{}", std::process::id())).unwrap()
}

/// Calls `test` with a session in which the kernel resolves paths, and then with one in which the
/// broker does.
fn run_with_and_without_broker(sandbox: &mut Sandbox, test: impl Fn(&Session)) {
    for sandbox in [sandbox.clone(), sandbox.deny("*.pem").clone()] {
        let session = start_session(&sandbox);
        test(&session);
        session.stop().unwrap();
    }
}

#[track_caller]
pub fn run_script(session: &Session, script: &str) -> String {
    expect_stdout(with_script(session.command("sh"), script).output())
}

#[track_caller]
pub fn expect_error<T>(result: ravelin::Result<T>, expected: Kind) -> FileError {
    match result.map(drop) {
        Err(Error::File(error)) if error.kind == expected => error,
        other => panic!("expected {expected:?}, received {other:?}"),
    }
}

fn generate_bytes(count: usize) -> Vec<u8> {
    (0..count).map(|index| (index % 251) as u8).collect()
}

fn run_on_host(script: &str) {
    assert!(std::process::Command::new("sh").args(["-ec", script]).status().unwrap().success());
}

#[test]
fn file_calls_and_commands_see_the_same_files() {
    run_as_caller(SESSION_BACKENDS, |sandbox| {
        run_with_and_without_broker(sandbox, |session| {
            let files = session.files();
            files.write("/tmp/a/b/notes", b"one\r\n", WITH_PARENTS).unwrap();
            let append = WriteOptions { append: true, mode: Some(0o751), ..TRUNCATE };
            files.write("/tmp/a/b/notes", b"two", append).unwrap();
            let script = "cd /tmp/a; cat b/notes; ln -s b link; touch -d @-1.5 b/notes; : >empty";
            assert_eq!(run_script(session, script), "one\r\ntwo");
            assert_eq!(files.read("/tmp/a/link/notes").unwrap(), b"one\r\ntwo");
            assert_eq!(files.read("/tmp/a/empty").unwrap(), b"");

            let metadata = files.stat("/tmp/a/b/notes").unwrap();
            assert_eq!((metadata.file_type, metadata.size), (FileType::File, 8));
            assert_eq!(metadata.mode, 0o751);
            assert_eq!(metadata.modified, UNIX_EPOCH - Duration::from_millis(1500));
            assert_eq!(files.stat("/tmp/a/link").unwrap().file_type, FileType::Directory);
            assert_eq!(files.lstat("/tmp/a/link").unwrap().symlink_target, Some("b".into()));
            let entries = files.list("/tmp/a").unwrap();
            assert_eq!(
                Vec::from_iter(entries.iter().map(|entry| &entry.name)),
                ["b", "empty", "link"]
            );
            assert_eq!(entries[2].metadata.file_type, FileType::Symlink);

            let name = OsStr::from_bytes(b"not-utf8-\xff\n");
            files.write("relative", b"x", TRUNCATE).unwrap();
            files.rename("relative", name).unwrap();
            assert_eq!(fs::read(name).unwrap(), b"x");
            files.remove(name).unwrap();
            files.create_dir_all("x/y/.").unwrap();
            files.create_dir_all("x/y").unwrap();
            files.clone().current_dir("x").create_dir("z").unwrap();
            files.remove("x/z").unwrap();
            symlink("/tmp/a", "x/y/link").unwrap();
            files.remove_all("x").unwrap();
            assert_eq!(files.list(".").unwrap(), []);
            assert_eq!(files.list("/tmp/a").unwrap().len(), 3);
            run_script(session, "mkdir /tmp/many; cd /tmp/many; seq 1100 | xargs touch");
            assert_eq!(files.list("/tmp/many").unwrap().len(), 1100);
        })
    });
}

#[test]
fn each_failure_has_its_kind_and_no_special_file_blocks() {
    run_as_caller(SESSION_BACKENDS, |sandbox| {
        fs::write("../outside/file", SECRET).unwrap();
        run_with_and_without_broker(sandbox.tmp_size(1 << 20), |session| {
            let mut files = session.files();
            files.current_dir("/tmp");
            run_script(
                session,
                "cd /tmp; mkdir -p d/e; echo text >file; mkfifo fifo; ln -s loop loop",
            );
            expect_error(files.read("missing"), Kind::NotFound);
            expect_error(files.read(resolve_path("../outside/file")), Kind::NotFound);
            expect_error(files.write("missing/file", b"", TRUNCATE), Kind::NotFound);
            expect_error(files.write("/usr/file", b"", TRUNCATE), Kind::Denied);
            expect_error(files.read("d"), Kind::IsADirectory);
            expect_error(files.write("d", b"", TRUNCATE), Kind::IsADirectory);
            expect_error(files.list("file"), Kind::NotADirectory);
            expect_error(files.write("file/a/b", b"", WITH_PARENTS), Kind::NotADirectory);
            expect_error(files.create_dir("d"), Kind::AlreadyExists);
            expect_error(files.create_dir_all("file"), Kind::AlreadyExists);
            let create_new = WriteOptions { create_new: true, ..TRUNCATE };
            expect_error(files.write("file", b"", create_new), Kind::AlreadyExists);
            expect_error(files.remove("d"), Kind::DirectoryNotEmpty);
            expect_error(files.read("loop"), Kind::InvalidPath);
            expect_error(files.read("a\0b"), Kind::InvalidPath);
            expect_error(files.read("a/".repeat(9000)), Kind::InvalidPath);
            expect_error(files.remove_all("."), Kind::InvalidPath);
            expect_error(files.clone().max_read(4).read("file"), Kind::TooLarge);
            assert_eq!(files.clone().max_read(5).read("file").unwrap(), b"text\n");
            for path in ["fifo", "/dev/zero"] {
                expect_error(files.read(path), Kind::NotARegularFile);
                expect_error(files.write(path, b"x", TRUNCATE), Kind::NotARegularFile);
                expect_error(files.list(path), Kind::NotADirectory);
            }
            expect_error(files.write("large", &vec![0; 8 << 20], TRUNCATE), Kind::NoSpace);
        })
    });
}

#[test]
fn denies_and_masks_hold_through_planted_symlinks() {
    run_as_caller(SESSION_BACKENDS, |sandbox| {
        for path in [".env", "masked", "../outside/file"] {
            fs::write(path, SECRET).unwrap();
        }
        let session = start_session(sandbox.deny(".env").mask("masked"));
        let files = session.files();
        run_script(&session, "ln -s .env inside; ln -s ../outside/file outside");
        for path in [".env", "inside"] {
            let error = expect_error(files.read(path), Kind::Denied);
            assert_eq!(error.denials[0].rule, "--deny .env");
            assert!(error.to_string().contains("(--deny .env)"), "{error}");
            expect_error(files.write(path, b"", TRUNCATE), Kind::Denied);
        }
        expect_error(files.rename(".env", "moved"), Kind::Denied);
        expect_error(files.remove(".env"), Kind::Denied);
        expect_error(files.write("new/.env", b"", WITH_PARENTS), Kind::Denied);
        expect_error(files.read("outside"), Kind::NotFound);
        assert!(files.write("outside", b"", TRUNCATE).is_err());
        assert_eq!(files.read("masked").unwrap(), b"");
        for path in [".env", "masked", "../outside/file"] {
            assert_eq!(fs::read_to_string(path).unwrap(), SECRET);
        }
    });
}

#[test]
fn git_and_autorun_files_are_protected_and_the_supervisor_is_unreachable() {
    run_as_caller(SESSION_BACKENDS, |sandbox| {
        run_on_host("git init -q; mkdir -p .git/hooks");
        let config = fs::read(".git/config").unwrap();
        run_with_and_without_broker(sandbox, |session| {
            let files = session.files();
            expect_error(files.write(".git/hooks/pre-commit", b"", TRUNCATE), Kind::Denied);
            let pager = [&config[..], b"[core]\npager = evil\n"].concat();
            expect_error(files.write(".git/config", &pager, TRUNCATE), Kind::Denied);
            let result = files.write(".vscode/tasks.json", b"{}", WITH_PARENTS);
            let error = expect_error(result, Kind::Denied);
            assert!(error.denials[0].rule.contains("the change was moved to"), "{error}");
            assert!(!resolve_path(".vscode/tasks.json").exists());
            assert_eq!(files.read(".git/HEAD").unwrap(), fs::read(".git/HEAD").unwrap());

            for name in ["mem", "maps", "environ", "exe"] {
                assert!(files.read(format!("/proc/self/{name}")).is_err(), "{name}");
            }
            assert!(files.list("/proc/self/fd").is_err());
            // The supervisor has descriptors of the directories behind the git filter.
            for fd in 0..24 {
                assert!(files.list(format!("/proc/self/fd/{fd}")).is_err(), "{fd}");
                assert!(files.stat(format!("/proc/self/fd/{fd}")).is_err(), "{fd}");
                assert!(files.lstat(format!("/proc/self/fd/{fd}/hooks")).is_err(), "{fd}");
                let hook = format!("/proc/self/fd/{fd}/hooks/pre-commit");
                assert!(files.write(&hook, b"", TRUNCATE).is_err(), "{fd}");
                assert!(files.create_dir(&hook).is_err(), "{fd}");
            }
            assert!(!resolve_path(".git/hooks/pre-commit").exists());
            assert_eq!(fs::read(".git/config").unwrap(), config);
        })
    });
}

#[test]
fn changes_go_to_the_overlay_also_under_a_mount_and_a_size_limit() {
    run_as_caller(SESSION_BACKENDS, |sandbox| {
        run_on_host("mkdir old; echo text >old/file");
        let sandbox = sandbox.mount(".", "/workspace").overlay("files").overlay_size(4 << 20);
        let session = start_session(sandbox);
        let files = session.files();
        files.rename("/workspace/old", "/workspace/new").unwrap();
        files.write("added", b"added", TRUNCATE).unwrap();
        assert_eq!(run_script(&session, "pwd; cat new/file added"), "/workspace\ntext\nadded");
        expect_error(files.write("large", &vec![1; 16 << 20], TRUNCATE), Kind::NoSpace);
        assert_eq!(fs::read_dir(".").unwrap().count(), 1);
        assert_eq!(fs::read("old/file").unwrap(), b"text\n");
    });
}

#[test]
fn streams_carry_every_byte_and_can_be_abandoned() {
    run_as_caller(SESSION_BACKENDS, |sandbox| {
        let session = start_session(sandbox);
        let files = session.files();
        let expected = generate_bytes(3_000_001);
        let mut writer = files.create("large", TRUNCATE).unwrap();
        expected.chunks(700_001).for_each(|chunk| writer.write_all(chunk).unwrap());
        writer.finish().unwrap();
        assert!(fs::read("large").unwrap() == expected);
        let mut contents = Vec::new();
        files.open("large", 5).unwrap().read_to_end(&mut contents).unwrap();
        assert!(contents == expected[5..]);

        drop(files.open("large", 0).unwrap());
        drop(files.create("abandoned", TRUNCATE).unwrap());
        let mut writer = files.clone().timeout(Duration::from_secs(1)).create("late", TRUNCATE);
        // Under load, the timeout can expire before the file is open.
        ravelin_tests::wait_until("the timeout expires", || {
            let result = writer.as_mut().map_or(Ok(()), |writer| writer.write_chunk(b"x"));
            if let Err(error) = result {
                writer = Err(error);
            }
            writer.is_err()
        });
        expect_error(writer, Kind::TimedOut);
        assert!(files.read("large").unwrap() == expected);

        let mut reader = files.open("large", 0).unwrap();
        session.stop().unwrap();
        assert!(reader.read_to_end(&mut contents).is_err());
        assert!(matches!(files.read("large"), Err(Error::Refused(_))));
    });
}

#[test]
fn async_calls_run_concurrently_on_one_thread() {
    run_as_caller(SESSION_BACKENDS, |sandbox| {
        let session = start_session(sandbox);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let tasks = Vec::from_iter((0..4).map(|index| {
            let files = session.files();
            runtime.spawn(async move {
                let expected = generate_bytes(1_000_000 + index);
                let path = format!("/tmp/{index}/file");
                files.write_async(&path, &expected, WITH_PARENTS).await.unwrap();
                assert!(files.read_async(&path).await.unwrap() == expected);
                files.copy_out_async(&path, format!("copy-{index}")).await.unwrap();
                files.remove_all_async(format!("/tmp/{index}")).await.unwrap();
                expect_error(files.stat_async(&path).await, Kind::NotFound);
            })
        }));
        tasks.into_iter().for_each(|task| runtime.block_on(task).unwrap());
        assert_eq!(fs::metadata("copy-3").unwrap().size(), 1_000_003);
    });
}
