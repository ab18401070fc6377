// What a gamepad and a headset's controllers have in common.

// Returns a function that lists the names of the buttons which went down since its last call.
export function edges() {
  const held = new Set();
  return (pad, names) => Object.entries(names).filter(([number, name]) => {
    const isNew = pad.buttons[number]?.pressed && !held.has(name);
    held[pad.buttons[number]?.pressed ? "add" : "delete"](name);
    return isNew;
  }).map(([, name]) => name);
}

export function vibrate(pad, strength) {
  if (!(strength > 0)) return;
  const effect = { duration: 60, strongMagnitude: strength, weakMagnitude: strength };
  const done = pad.hapticActuators?.[0]?.pulse?.(strength, 60) ?? pad.vibrationActuator?.playEffect("dual-rumble", effect);
  done?.catch(() => {}); // A pad without a motor still drives.
}
