//! `segue completions`: writes a shell's completion script.

use clap::CommandFactory;
use clap_complete::Shell;

use crate::Cli;
use crate::failure::Outcome;
use crate::output::print;

const EXAMPLES: &str = "\
Examples:
  segue completions bash > ~/.local/share/bash-completion/completions/segue
  segue completions zsh > ~/.zfunc/_segue
  segue completions fish > ~/.config/fish/completions/segue.fish";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Completions {
    /// The shell to write it for
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> Outcome {
        // Into memory first: the generator panics if a write fails, as one to a closed pipe does.
        let mut script = Vec::<u8>::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "segue", &mut script);
        print(script)
    }
}
