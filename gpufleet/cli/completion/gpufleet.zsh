#compdef gpufleet
# Completion of gpufleet for zsh. In ~/.zshrc, after compinit:  eval "$(gpufleet completion zsh)"
_gpufleet() {
    local -a answer
    answer=("${(@f)$(command gpufleet __complete zsh "${words[1,CURRENT-1]} $QIPREFIX$PREFIX" 2>/dev/null)}")
    if [[ $answer[1] == files ]]; then
        compset -P 1 '--*='
        _files
    else
        compadd -- "${(@)answer[2,-1]}"
    fi
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then _gpufleet "$@"; else compdef _gpufleet gpufleet; fi
