# Repackages the files of the Debian package for Amazon Linux 2023 and RHEL 9. scripts/package
# defines the ravelin_* macros. rpmbuild derives the library requirements from the programs.

# The programs are already stripped and the manuals compressed.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w7.zstdio

Name: ravelin
Version: %{ravelin_version}
Release: %{ravelin_release}
Summary: %{ravelin_summary}
License: %{ravelin_license}
# libtss2-tctildr loads this library with dlopen.
Requires: libtss2-tcti-device.so.0()(64bit)
Requires: systemd
Requires(post,preun,postun): systemd

%description
%{ravelin_description}

%install
cp -a "%{ravelin_root}/." "%{buildroot}"

%files -f "%{ravelin_file_list}"

# Debian's rpmbuild has no systemd macros, so the scriptlets call systemctl. $1 is the number of
# installed versions after the operation.
%post
systemd-sysusers ravelin.conf || exit
if [ "$1" -eq 1 ]; then
    systemctl --no-reload --quiet preset %{ravelin_enabled_units} || :
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    for unit in %{ravelin_enabled_units}; do
        if systemctl --quiet is-enabled "$unit"; then systemctl start "$unit"; fi
    done
    # The sockets stay open during the restart, so a client waits for the new helper.
    systemctl try-restart ravelin-egress.service ravelin.service
fi || :

%preun
if [ "$1" -eq 0 ]; then
    systemctl --no-reload --quiet disable %{ravelin_enabled_units}
    if [ -d /run/systemd/system ]; then systemctl stop %{ravelin_units}; fi
fi || :

%postun
if [ -d /run/systemd/system ]; then systemctl daemon-reload; fi || :
