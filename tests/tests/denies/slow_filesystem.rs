//! A file system that does not respond delays no brokered call on another.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::AsRawFd;

use ravelin_tests::CALLER;
use ravelin_tests::mounts::with_private_mounts;
use ravelin_tests::workspace::create_workspace_per_backend;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

#[test]
fn calls_that_a_file_system_blocks_delay_no_others() {
    with_private_mounts(|machine| {
        for workspace in create_workspace_per_backend() {
            let workspace = workspace.with_machine(machine);
            workspace.mkdir("hung");
            // No server reads this device, so every operation on the mount blocks until it is closed.
            let device = File::options().read(true).write(true).open("/dev/fuse").unwrap();
            let fd = device.as_raw_fd();
            let options =
                format!("fd={fd},rootmode=40000,user_id={CALLER},group_id={CALLER},allow_other");
            let options = CString::new(options).unwrap();
            mount("hung", workspace.path("hung"), "fuse", MountFlags::empty(), &*options).unwrap();
            let script = "
                cat /proc/self/cwd/hung/d 2>&- &
                sleep 0.1
                for name in a b c; do cat hung/$name 2>&- & mkdir hung/$name 2>&- & done
                sleep 0.5
                mkdir d; echo responsive >d/a; mv d/a d/b; mv d e; cat e/b; wait";
            let mut running = workspace.start("--deny .env", script);
            running.expect_line("responsive");
            drop(device);
            running.finish().assert_success();
            unmount(workspace.path("hung"), UnmountFlags::DETACH).unwrap();
        }
    });
}
