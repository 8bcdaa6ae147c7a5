# Completion of gpufleet for fish:  gpufleet completion fish > ~/.config/fish/completions/gpufleet.fish
function __gpufleet_complete
    set -l answer (command gpufleet __complete fish (commandline -cp | string collect) 2>/dev/null)
    if test "$answer[1]" = files
        # What fish offers for a command that it does not know, which also takes quotes and --flag=.
        complete -C "'' "(commandline -ct | string collect)
    else
        string join \n -- $answer[2..]
    end
end
complete -c gpufleet -f -a '(__gpufleet_complete)'
