# shellcheck shell=bash
# Evidence for the host to verify.

test_unprivileged_caller_gets_evidence() {
    run_as agent ravelin attest --nonce 00112233445566778899aabbccddeeff --out evidence
    run_as agent ravelin status --json >status.json
    assert_report '.trusted and .proof == "pinned"' status.json
    jq --raw-output .instance status.json >instance
    cp evidence instance /etc/ravelin/policy /out
}
