#cloud-config
# Installs Ravelin on a stock Debian or Ubuntu image, enrolls the VM at its first boot, and only
# then starts the agent. The same file serves GCE, AWS and Azure. Replace:
#
#   PACKAGE_URL, PACKAGE_SHA256   where you host Ravelin's package, and its `sha256sum`
#   SIGNED_POLICY                 the output of `base64 -w0 policy`
#   KIND                          one of that policy's kinds
#
# A signed policy contains no secret. The owner's key stays off the machine. Add what installs your
# agent as agent.service, without enabling it.

write_files:
  - path: /run/ravelin-first-policy
    encoding: b64
    content: SIGNED_POLICY
  # On Azure, add "Global Virtual TPM CA - 03", which cannot be fetched: see docs/clouds/azure.md.
  # - path: /var/lib/ravelin/chain.pem
  #   encoding: b64
  #   content: the output of `base64 -w0 ca-03.pem`

runcmd:
  # cloud-init joins these into one script, which would otherwise continue after a failure.
  - set -e
  # On Amazon Linux 2023 or RHEL 9, replace the next three commands with these:
  #   curl --fail --location --retry 5 --output /run/ravelin.rpm 'PACKAGE_URL'
  #   echo 'PACKAGE_SHA256  /run/ravelin.rpm' | sha256sum --check
  #   dnf install --assumeyes /run/ravelin.rpm
  - /usr/lib/apt/apt-helper download-file 'PACKAGE_URL' /run/ravelin.deb SHA256:PACKAGE_SHA256
  - apt-get update
  - apt-get install --yes -o DPkg::Lock::Timeout=300 /run/ravelin.deb
  # Retries for five minutes: Azure writes its certificate asynchronously, and a fetch can fail.
  - |
    attempt=1
    until systemctl start ravelin-chain; ravelin-helper enroll --policy /run/ravelin-first-policy --kind KIND; do
      [ "$attempt" -lt 30 ] || exit 1
      attempt=$((attempt + 1))
      sleep 10
    done
  # Status also exits 1 while a secret is not yet sealed, which must not stop the first boot.
  - ravelin status || ravelin status --prometheus | grep --quiet --line-regexp 'ravelin_trusted 1'
  - systemctl enable --now --no-block agent.service
