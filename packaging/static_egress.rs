//! `ravelin-egress` for the static tarball. The packages ship the dynamically linked program, which
//! uses the host's NSS modules and receives its glibc updates.

fn main() -> std::process::ExitCode {
    ravelin_egress::main()
}
