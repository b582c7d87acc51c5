// Pointwise work. Each thread takes a patch of ROWS x WIDTH elements of the last two axes.

using Patch = Rectangle<ROWS, WIDTH>;

DEV void run_block(const Params& p, u32 block) {
  const Index thread = Index(block) * THREADS + threadIdx.x;
  if (thread >= Index(p.threads)) return;

  // STACK neighbouring threads take patches one above another, to read whole sectors of columns.
  Patch patch;
  patch.at = unflatten(thread / STACK, p.patches);
  patch.at[Patch::ACROSS] *= WIDTH;
  patch.columns = math::min<Index>(WIDTH, Index(p.columns) - patch.at[Patch::ACROSS]);
  patch.rows = 1;
  if constexpr (ROWS > 1) {
    patch.at[Patch::DOWN] = (patch.at[Patch::DOWN] * STACK + thread % STACK) * ROWS;
    patch.rows = math::min<Index>(ROWS, Index(p.rows) - patch.at[Patch::DOWN]);
    if (patch.rows <= 0) return;
  }

  if (patch.rows == ROWS && patch.columns == WIDTH) {
    evaluate(p, Patch{patch.at, ROWS, WIDTH});  // with constants here, no check is left
  } else {
    evaluate(p, patch);
  }
}
