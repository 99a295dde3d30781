def form_chains(machine, launches, outputs):
    return launches
