format_version: 1
name: sawyer
description: Meta-World's arm, in the ten tasks of MT10. sawyer.py has the environment.
rate_hz: 20
cameras: [behind_gripper, gripper]
state:
  - {name: hand, kind: vector, size: 3, units: m}
  - {name: gripper, kind: gripper, open: 1, closed: 0}
action:
  - {name: hand, kind: velocity, size: 3}
  - {name: gripper, kind: gripper, open: -1, closed: 1}
gymnasium:
  id: sawyer:Sawyer-v0
  success: success
  images: {behind_gripper: behindGripper, gripper: gripperPOV}
  state:
    hand: {key: hand, slice: [0, 3]}
    gripper: {key: hand, slice: [3, 4]}
  tasks:
    reach: {prompt: reach for the red dot, kwargs: {task: reach-v3}}
    push: {prompt: push the puck to the green dot, kwargs: {task: push-v3}}
    pick_place: {prompt: pick up the puck and hold it at the blue dot, kwargs: {task: pick-place-v3}}
    door_open: {prompt: open the door, kwargs: {task: door-open-v3}}
    drawer_open: {prompt: pull the drawer open, kwargs: {task: drawer-open-v3}}
    drawer_close: {prompt: push the drawer shut, kwargs: {task: drawer-close-v3}}
    button_press: {prompt: press the button from above, kwargs: {task: button-press-topdown-v3}}
    peg_insert: {prompt: insert the peg into the side of the box, kwargs: {task: peg-insert-side-v3}}
    window_open: {prompt: slide the window open, kwargs: {task: window-open-v3}}
    window_close: {prompt: slide the window closed, kwargs: {task: window-close-v3}}
