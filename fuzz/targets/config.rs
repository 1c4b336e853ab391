//! What `--config` reads.

#![no_main]

libfuzzer_sys::fuzz_target!(|config: &str| {
    let _ = ravelin::Sandbox::from_config(config);
    let _ =
        ravelin::Sandbox::from_config(&format!("[sandbox]\nbackend='restricted-host'\n{config}"));
});
