# Completion of gpufleet for bash. In ~/.bashrc:  eval "$(gpufleet completion bash)"
_gpufleet() {
    local kind word
    COMPREPLY=()
    {
        IFS= read -r kind
        while IFS= read -r word; do COMPREPLY+=("$word"); done
    } < <(command gpufleet __complete bash "${COMP_LINE:0:COMP_POINT}" "$2" 2>/dev/null)
    if [[ $kind == files ]]; then compopt -o default; fi
}
complete -F _gpufleet gpufleet
