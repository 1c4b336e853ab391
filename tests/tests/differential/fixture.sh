# shellcheck shell=sh
# Creates the state from which every git scenario starts. `work` is a fresh clone of
# `remotes/origin.git`, which has the branches main, feature, conflict, editor and hooks.

git config --global user.name Agent
git config --global user.email agent@example.com
git config --global init.defaultBranch main
git config --global advice.detachedHead false

mkdir ../remotes
cd ../outside || exit
git init -q library
cd library || exit
commit_line library.txt 'library 1'
commit_line library.txt 'library 2'
git clone -q --bare . ../../remotes/library.git

git init -q ../project
cd ../project || exit
commit_line .gitignore .env
commit_line .vscode/settings.json '{}'
commit_line .husky/pre-commit 'echo pre-commit 1'
commit_line docs/guide.md guide
commit_line src/main.txt 'main 1'
git tag -a v1 -m v1
git checkout -qb feature
commit_line src/feature.txt 'feature 1'
commit_line src/feature.txt 'feature 2'
commit_line docs/feature.md 'feature 3'
git checkout -qb conflict main
commit_line src/main.txt 'conflicting line'
git checkout -qb editor main
commit_line .vscode/settings.json '// editor'
for path in .vscode/tasks.json .idea/workspace.xml .mcp.json .claude/settings.json .envrc; do
    commit_line "$path" "$path"
done
git checkout -qb hooks main
commit_line .husky/pre-commit 'echo pre-commit 2'
commit_line .husky/pre-push 'echo pre-push'
git checkout -q main
commit_line src/main.txt 'main 2'
commit_line README readme
git clone -q --bare . ../../remotes/origin.git

cd ../.. || exit
git -C remotes/origin.git gc -q
git clone -q --no-local "$PWD/remotes/origin.git" work
echo dummy-secret >work/.env
