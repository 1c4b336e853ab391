//! Links the tarball's copy of `ravelin-egress` statically.

#[path = "../frontend/static_link/mod.rs"]
mod static_link;

fn main() {
    static_link::link_statically("ravelin-egress-static");
}
