# shellcheck shell=bash disable=SC2154
# The boot after five resets in a row. Three would lock out a key with dictionary attack protection.

test_five_unclean_resets_cause_no_lockout() {
    assert_trusted
    assert_exit_code 0 tpm2_getcap properties-variable
    assert_output_matches 'orderly: +0\s'
    assert_output_matches 'TPM2_PT_LOCKOUT_COUNTER: 0x0\s'
}
