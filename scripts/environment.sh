# Sourced by the scripts that set themselves up. It moves to the root of the repository.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# Most installed modules are never imported, so each is compiled on its first use instead.
unset PYTHONDONTWRITEBYTECODE

# use_environment FOLDER: activates the virtual environment there, making it if need be.
use_environment() {
  if [[ ! -f $1/ready ]]; then
    python3 -m venv "$1"
    "$1/bin/python" -m pip install --quiet 'pip>=26.3'
    touch "$1/ready"
  fi
  source "$1/bin/activate"
}

# install_extras LIST: installs what the package and those extras need, but not the package.
install_extras() {
  local stamp=$VIRTUAL_ENV/pyproject-for-$1
  if ! cmp --silent pyproject.toml "$stamp"; then
    echo "Installing the dependencies of [$1] into $VIRTUAL_ENV"
    FASTDEPLOY_PADDLE=OFF python -m pip install --quiet --no-compile --only-deps ".[$1]"
    cp pyproject.toml "$stamp"
  fi
}

# Prints ON where CUDA kernels could be both built and run.
cuda_is_usable() {
  if command -v nvcc >/dev/null && nvidia-smi >/dev/null 2>&1; then echo ON; else echo OFF; fi
}
