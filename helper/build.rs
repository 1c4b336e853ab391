//! Orders the helper's functions, which each worker maps again after its fork.

#[path = "../frontend/function_order.rs"]
mod function_order;

fn main() {
    function_order::order_functions("ravelin-helper");
}
