; For a processor that has no file of its own: it spins with no hint, and keeps its float mode.

define internal void @relax() nounwind {
  ret void
}

define internal i64 @float_mode() nounwind {
  ret i64 0
}

define internal i64 @default_float_mode(i64 %mode) nounwind {
  ret i64 %mode
}

define internal void @set_float_mode(i64 %mode) nounwind {
  ret void
}
