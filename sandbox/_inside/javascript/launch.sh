# Starts the process for TypeScript tools. $1 is the workspace; further arguments are variables to leave out.
# The channel moves to descriptors 3 and 4, so that nothing which is printed can pass for a message.
exec 3<&0 4>&1 0</dev/null 1>&2
workspace=$1
shift
unset NODE_OPTIONS NODE_PATH BUN_OPTIONS BUN_INSPECT BUN_INSPECT_PRELOAD SANDBOX_LAUNCH "$@"
start='eval(process.env.SANDBOX_PROGRAM)(import.meta, (name) => import(name))'
set -f
IFS=:
for runtime in bun node; do
  for folder in $PATH; do
    case $folder/ in "$workspace"/* | [!/]* | /) continue ;; esac
    [ -x "$folder/$runtime" ] || continue
    # Each reads its settings from the directory that it starts in, which is /.
    [ $runtime = node ] || exec "$folder/bun" --no-install --config=/dev/null --tsconfig-override=/dev/null -e "$start"
    exec "$folder/node" --no-warnings --experimental-import-meta-resolve --input-type=module -e "$start"
  done
done
exit 86
