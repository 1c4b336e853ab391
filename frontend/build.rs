//! Links the `ravelin` program statically where the C library allows it. Loading shared libraries
//! would take about as long as the sandboxed spawn itself.

mod function_order;
mod static_link;

fn main() {
    println!("cargo::rerun-if-changed=static_link");
    if std::env::var_os("CARGO_FEATURE_CLI").is_some() {
        static_link::link_statically("ravelin");
        // The tarball has these too.
        static_link::link_statically("ravelin-image");
        static_link::link_statically("ravelin-mcp");
        function_order::order_functions("ravelin");
    }
}
