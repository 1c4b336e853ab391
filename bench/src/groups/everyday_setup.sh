# shellcheck shell=sh
# Turns the current directory, which has src/part0 to src/part7, into the repository of the
# `everyday` group, and creates the workloads' inputs.

git config --global user.name bench
git config --global user.email bench@localhost
git init -qb main
printf '/inputs\n/output\n' >.gitignore
touch changes.txt
# git rereads a file whose timestamp is not older than the index.
find . -name .git -prune -o -type f -exec touch -d '1 hour ago' {} +
# The automatic gc would run in the background, during a measurement.
git config gc.auto 0
git add .gitignore changes.txt src/part[0-3]
git commit -qm half
git branch half
git add src
git commit -qm all
git gc -q
git config --unset gc.auto

tar -cf inputs/half.tar src/part[0-3]
cd inputs || exit
{
    echo 'create table entries (value);'
    seq -f 'insert into entries values (%g);' 3000
} >commits.sql

for index in $(seq 10); do
    name=package$index
    metadata=$name-1.0.dist-info
    mkdir package "$name" "$metadata"
    for module in $(seq 50); do
        seq -f 'exports.value%g = 1;' 50 >"package/module$module.js"
        seq -f 'value%g = 1' 50 >"$name/module$module.py"
    done
    printf '{"name": "%s", "version": "1.0.0"}\n' "$name" >package/package.json
    tar -czf "$name.tgz" package
    printf 'Metadata-Version: 2.1\nName: %s\nVersion: 1.0\n' "$name" >"$metadata/METADATA"
    printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >"$metadata/WHEEL"
    printf '%s,,\n' "$name"/* "$metadata"/* "$metadata/RECORD" >"$metadata/RECORD"
    python3 -m zipfile -c "$name-1.0-py3-none-any.whl" "$name" "$metadata"
    rm -r package "$name" "$metadata"
done
